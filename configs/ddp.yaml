# Overlay: one process for each device. On a CPU, add --trainer.devices to say how many.
trainer:
  strategy: ddp
