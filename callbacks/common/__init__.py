"""The parts that several callbacks use."""
