"""For samples that cannot run together: split by branch, or one at a time."""
