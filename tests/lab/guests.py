def obstacle():
    return "later"
