"""What made a run, so that two methods are never pooled."""
