from words import commonest

assert commonest("b a B c a b", 2) == [("b", 3), ("a", 2)]
assert commonest("z y x", 5) == [("x", 1), ("y", 1), ("z", 1)]
assert commonest("", 1) == []
