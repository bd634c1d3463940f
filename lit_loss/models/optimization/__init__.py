"""The parts of the shipped models' optimizer: its groups, its schedule, and the choice of other classes for either."""
