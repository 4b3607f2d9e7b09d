def commonest(text, count):
    """The most frequent words, with how often each occurs. Ties go by the alphabet."""
    words = text.lower().split()
    tally = [(word, words.count(word)) for word in set(words)]
    return sorted(tally, key=lambda pair: (-pair[1], pair[0]))[:count]
