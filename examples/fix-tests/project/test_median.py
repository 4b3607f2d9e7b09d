from median import median


def test_the_values_need_not_be_sorted():
    assert median([9, 1, 5]) == 5


def test_an_even_count_gives_the_mean_of_the_middle_two():
    assert median([1, 2, 3, 4]) == 2.5
