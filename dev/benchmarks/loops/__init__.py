"""One agent in each framework, which looks things up for as long as its model asks it to."""
