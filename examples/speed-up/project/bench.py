import json
import sys

from words import commonest

print(json.dumps(commonest(sys.stdin.read(), 10)))
