"""Tables as people save them: reading files, coding columns as features, and writing predictions."""
