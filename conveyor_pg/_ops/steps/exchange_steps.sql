call conveyor.commit_steps(%(worker)s, %(requests)s, null)
