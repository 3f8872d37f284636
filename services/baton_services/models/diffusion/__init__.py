"""What the families in diffusers' layout share. docs/adding-a-model.md tells how to add one."""
