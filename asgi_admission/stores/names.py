import hashlib


def digest(name: str) -> str:
    """A pool's or a tenant's name, which is any text, in a form that is safe to store."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
