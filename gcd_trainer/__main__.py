from gcd_trainer.cli import train_command

train_command()
