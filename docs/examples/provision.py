"""Creates a tenant with one user, and prints the user's creds file.

    CLAIMWARD_URL=... CLAIMWARD_API_TOKEN_FILE=... python3 provision.py CUSTOMER KEY

KEY is the job's idempotency key. After a failure, run it again with the same one.
"""

import http.client
import json
import os
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

TRIES = 30


def provision(customer: str, key: str) -> str:
    token = Path(os.environ["CLAIMWARD_API_TOKEN_FILE"]).read_text().strip()
    request = urllib.request.Request(
        os.environ["CLAIMWARD_URL"] + "/v1/accounts",
        json.dumps({"name": customer, "external_id": customer, "user": {}}).encode(),
        {"Authorization": f"Bearer {token}", "Idempotency-Key": key},
    )
    for _ in range(TRIES):
        try:
            with urllib.request.urlopen(request, timeout=70) as response:
                answer = json.load(response)
        except urllib.error.HTTPError as error:
            problem = f"{error.code} {error.read().decode()}"
            if error.code < 500:
                sys.exit(f"refused: {problem}")
            pause = int(error.headers.get("Retry-After", "2"))
        except (OSError, http.client.HTTPException) as error:
            # The tenant may exist by now. The same key gets its credentials.
            problem, pause = str(error), 2
        else:
            if not answer.get("user"):
                sys.exit(f"{customer} exists already, as {answer['account']}")
            return str(answer["user"]["creds"])
        print(f"not confirmed: {problem}", file=sys.stderr)
        time.sleep(pause)
    sys.exit("gave up; run it again with the same key")


if __name__ == "__main__":
    print(provision(sys.argv[1], sys.argv[2]), end="")
