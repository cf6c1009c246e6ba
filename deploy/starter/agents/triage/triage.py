"""Suggests labels for the open issues of the repository that the message names (owner/name)."""

import json
import os
import sys
import urllib.error
import urllib.parse
import urllib.request


def main() -> None:
    repository = urllib.parse.quote(sys.stdin.read().strip())
    api = os.environ.get("GITHUB_API_URL", "https://api.github.com")
    request = urllib.request.Request(
        f"{api}/repos/{repository}/issues",
        # The variable holds a placeholder. The broker swaps it for the secret, outside the sandbox.
        headers={"Authorization": f"Bearer {os.environ['GITHUB_TOKEN']}"},
    )
    try:
        with urllib.request.urlopen(request) as response:
            issues = json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{error.code}: {error.read().decode(errors='replace')}")
    for issue in issues:
        text = f"{issue['title']} {issue.get('body') or ''}".lower()
        labels = [label for label in os.environ["LABELS"].split(",") if label in text]
        print(f"#{issue['number']}: {', '.join(labels) or 'no label'}", flush=True)


if __name__ == "__main__":
    main()
