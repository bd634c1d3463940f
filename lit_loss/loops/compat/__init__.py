"""What lit_loss expects of the installed Lightning, and the checks that stop a run if it is otherwise."""
