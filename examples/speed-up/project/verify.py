import json
import sys
from collections import Counter
from pathlib import Path

text, output = (Path(name).read_text() for name in sys.argv[1:])
tally = sorted(Counter(text.split()).items(), key=lambda pair: (-pair[1], pair[0]))
if output.strip() != json.dumps(tally[:10]):
    sys.exit(f"Expected {json.dumps(tally[:10])}, but got {output[:300]}")
