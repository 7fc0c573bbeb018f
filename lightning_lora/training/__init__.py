"""The parts of a training loop that the modules share: schedules, checkpoints, sharding and stopping."""
