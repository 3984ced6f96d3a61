-- The key of every advisory lock. Each includes the schema's name, so installs share none. The
-- migration runner has one more, hashtextextended(the schema's name, 1).

-- Held from the barrier to the commit by whoever adds to the history, so that its ids rise in commit
-- order. It comes before every barrier lock, so that two writers never wait for each other's.
create function conveyor.history_lock_key() returns bigint language sql immutable
  return hashtextextended('conveyor', 6);

-- Every claim holds it shared, and a change to a pause takes it exclusively as it commits.
create function conveyor.barrier_lock_key() returns bigint language sql immutable
  return hashtextextended('conveyor', 0);

-- The same for the pauses and limits of one queue's groups, so that those disturb no other queue.
create function conveyor.group_barrier_lock_key(queue text) returns bigint language sql immutable
  return hashtextextended('conveyor' || queue, 4);

-- Held by the one claim at a time that may count a group's jobs or delete its tickets. All groups share
-- 1,024 keys, so that large claims cannot fill the server's lock table.
create function conveyor.group_lock_key(queue text, group_name text) returns bigint language sql immutable
  return hashtextextended('conveyor', 5) # (hashtextextended(group_name, hashtext(queue)) & 1023);

-- Held by the one claim at a time that may count a queue's limits.
create function conveyor.admission_lock_key(queue text) returns bigint language sql immutable
  return hashtextextended('conveyor' || queue, 2);

-- Held while choosing a queue's canaries, so that two callers get different jobs.
create function conveyor.canary_lock_key(queue text) returns bigint language sql immutable
  return hashtextextended('conveyor' || queue, 3);

-- Held by the writer of one pause, so that two who make it at once do not collide.
create function conveyor.pause_lock_key(queue text, name text, hold text, group_name text default '__all__')
returns bigint language sql stable
  return hashtextextended(concat(jsonb_build_array('conveyor', queue, name, hold), nullif(group_name, '__all__')), 0);

-- Held by a starting worker while it records its aliases, so that another does not forget them meanwhile.
create function conveyor.alias_lock_key() returns bigint language sql immutable
  return hashtextextended('conveyor', 11);

-- Held by whoever moves a queue's mark.
create function conveyor.statistics_lock_key(queue text) returns bigint language sql immutable
  return hashtextextended('conveyor' || queue, 12);

-- Place 0 is shared by every listener that has a worker of this kind with room. Places 1 and 2 are the
-- seats of those that keep watch for the rest. See wakeups.sql.
create function conveyor.watch_lock_key(kind text, place integer) returns bigint language sql immutable
  return hashtextextended('conveyor' || kind, 20 + place);

-- A queue's sleep lock has two keys: this, and the hash of the queue's name. See wakeups.sql.
create function conveyor.sleep_lock_class() returns integer language sql immutable
  return hashtext('conveyor');
