import unittest

from words import commonest


class Commonest(unittest.TestCase):
    def test_case_is_ignored(self):
        assert commonest("b a B c a b", 2) == [("b", 3), ("a", 2)]

    def test_ties_go_by_the_alphabet(self):
        assert commonest("z y x", 5) == [("x", 1), ("y", 1), ("z", 1)]

    def test_no_words(self):
        assert commonest("", 1) == []
