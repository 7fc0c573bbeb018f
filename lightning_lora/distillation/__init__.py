"""Knowledge distillation: the teacher, the divergences and the loss, and the schedules that choose the answers."""
