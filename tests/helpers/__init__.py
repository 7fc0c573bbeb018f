"""Models, data, Trainers and reference implementations that the tests share."""
