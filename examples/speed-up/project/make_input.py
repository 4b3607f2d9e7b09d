import random

print(" ".join(f"word{random.randrange(1000)}" for _ in range(15_000)))
