"""The routes of admission itself, which `test_access_routes.py` tries."""

ACCESS_ROUTES: set[str] = set()
