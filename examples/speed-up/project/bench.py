import json
import time

from words import commonest

text = " ".join(f"word{number * number % 1009}" for number in range(10_000))
began = time.perf_counter()
commonest(text, 10)
print(json.dumps({"ms": round(1000 * (time.perf_counter() - began), 3)}))
