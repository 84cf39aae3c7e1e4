"""The learned kernel on the local solver: stages that each learn a kernel for what the earlier ones left."""
