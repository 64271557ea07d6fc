"""What a bias needs beyond its score mod: tiles in shared memory, floors, and its gradient."""
