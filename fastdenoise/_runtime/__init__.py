"""What ties kernels into torch: registration, the plan cache and launching. docs/architecture.md has the design."""
