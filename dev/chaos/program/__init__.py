"""What the workers run: one delegation that carries out any plan, its steps, and an adapter."""
