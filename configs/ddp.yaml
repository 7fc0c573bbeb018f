# Overlay: start one process for each device. On a CPU, set their number with --trainer.devices.
trainer:
  strategy: ddp
