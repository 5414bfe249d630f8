import json
from pathlib import Path

_FOLDER = Path(__file__).parents[2] / "tests" / "protocols" / "recorded"
RECORDINGS = [json.loads(file.read_text()) for file in sorted(_FOLDER.glob("*.json"))]
