"""A lane's record: its blocks, the state that they fold into, and what a store must do."""
