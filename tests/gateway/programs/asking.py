"""Asks each of its arguments in turn, with nothing slow to import."""

import json
import os
import sys
import urllib.request


def ask(prompt, **more):
    body = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": prompt}], **more}
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions", json.dumps(body).encode(), headers
    )
    with urllib.request.urlopen(request) as response:
        return (
            response.read().decode()
            if more.get("stream")
            else json.load(response)["choices"][0]["message"]["content"]
        )


if __name__ == "__main__":
    for prompt in sys.argv[1:]:
        print(ask(prompt), flush=True)
