"""The routes under `ADMIN_PREFIX`, and what they show and change."""
