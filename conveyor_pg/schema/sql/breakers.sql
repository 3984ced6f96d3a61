-- Circuit breakers. An open one is an ordinary pause under a hold of its own, so it cannot lift a
-- person's. A breaker is open exactly while its pause exists. breaker_tending.sql trips and closes them.
--
-- A name's row has the group '__all__'. If it is `per_group`, a group gets a row of its own, with a copy
-- of the settings, for as long as it is open or has failed or closed lately.

create table conveyor.breakers (
  queue_name conveyor.label,
  job_name   conveyor.label,
  failures   conveyor.allowance not null,
  within     conveyor.span not null,
  cooldown   conveyor.span not null,
  ramp       conveyor.span not null,
  trips      integer not null default 0,  -- in a row; each doubles the cooldown
  closed_at  timestamptz,
  retry_at   timestamptz,  -- the next try or, while a canary is out, the next look at it. For a closed group, when to forget it.
  canary_id  bigint,
  cooldowns  smallint,  -- how many of them the present wait lasts. A group has it exactly while it is open.
  per_group  boolean not null default false,
  group_name text collate "C" default '__all__',
  primary key (queue_name, job_name, group_name)
);
create index breakers_due on conveyor.breakers (queue_name, retry_at) where retry_at is not null;
create index breakers_by_canary on conveyor.breakers (canary_id) where canary_id is not null;
comment on table conveyor.breakers is 'conveyor-pg: private; read the view breaker_status';

-- Append-only for workers, so that failures never wait for each other.
create table conveyor.breaker_failures (
  queue_name text collate "C" not null,
  job_name   text collate "C" not null,
  failed_at  timestamptz not null default clock_timestamp(),
  job_id     bigint not null,
  error      text not null,  -- only its type, as it becomes a reason that operators can read
  group_name text collate "C" not null default '__all__'  -- of the breaker that counts it
);
create index failures_by_breaker on conveyor.breaker_failures (queue_name, job_name, group_name, failed_at);
alter table conveyor.breaker_failures replica identity full;
comment on table conveyor.breaker_failures is 'conveyor-pg: private; failures that a breaker counts';

-- Append-only too.
create table conveyor.breaker_checks (
  queue_name text collate "C" not null,
  job_name   text collate "C" not null,
  due_at     timestamptz not null default statement_timestamp(),
  group_name text collate "C" not null default '__all__'
);
alter table conveyor.breaker_checks replica identity full;
create index breaker_checks_due on conveyor.breaker_checks (queue_name, due_at);
comment on table conveyor.breaker_checks is 'conveyor-pg: private; breakers that need a look';

-- Both kinds of row. Each pause is looked up, so that no plan reads them all.
create view conveyor.breaker_states as
  select queue_name::text, job_name::text, failures::integer, within::interval, cooldown::interval, ramp::interval,
         case when paused_at is null then 'closed' when canary_id is null then 'open' else 'testing' end as state,
         trips, case when paused_at is not null and canary_id is null then retry_at end as retry_at, canary_id,
         per_group, group_name, paused_at
  from conveyor.breakers b, lateral (select case group_name
    when '__all__' then (select paused_at from conveyor.paused_job_names p
                         where (p.queue_name, p.job_name, hold) = (b.queue_name, b.job_name, 'breaker'))
    else (select paused_at from conveyor.paused_groups p where p.group_name = b.group_name
            and ((p.queue_name, p.job_name, hold) = (b.queue_name, b.job_name, 'breaker')) is true)
    end offset 0) its_pause (paused_at);

create view conveyor.breaker_status as
  select queue_name, job_name, failures, within, cooldown, ramp, state, trips, retry_at, canary_id, per_group,
         (select count(*) from conveyor.breakers g where g.queue_name = b.queue_name and g.job_name = b.job_name
            and g.group_name <> '__all__' and cooldowns is not null) as open_groups
  from conveyor.breaker_states b where group_name = '__all__';

create view conveyor.group_breaker_status as
  select queue_name, job_name, group_name, state, trips, retry_at, canary_id
  from conveyor.breaker_states where group_name <> '__all__' and state <> 'closed';

create function conveyor.check_breaker(queue text, name text, wanted_group text default '__all__')
returns void language plpgsql as $$
begin
  insert into conveyor.breaker_checks (queue_name, job_name, group_name) values (queue, name, wanted_group);
end $$;

-- Gives a group its own row, unless it has one. The caller has locked the name's row, `of_name`, so that
-- the settings cannot change meanwhile, and the group's pause, so that this waits for nobody.
create function conveyor.add_group_breaker(of_name conveyor.breakers, wanted_group text) returns void
language plpgsql as $$
begin
  insert into conveyor.breakers (queue_name, job_name, failures, within, cooldown, ramp, per_group, group_name, retry_at)
  values (of_name.queue_name, of_name.job_name, of_name.failures, of_name.within, of_name.cooldown, of_name.ramp,
          of_name.per_group, wanted_group, clock_timestamp() + of_name.within)
  on conflict do nothing;
end $$;

-- A person may open a breaker too, by pausing under its hold.
create function conveyor.on_breaker_opened() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  its_group constant text := conveyor.group_of(new);
  of_name conveyor.breakers;
begin
  if its_group = '__all__' then
    perform conveyor.check_breaker(queue_name, job_name) from conveyor.breakers
    where (queue_name, job_name, group_name) = (new.queue_name, new.job_name, '__all__');
    return null;
  end if;
  select * into of_name from conveyor.breakers
  where (queue_name, job_name, group_name) = (new.queue_name, new.job_name, '__all__') and per_group for key share;
  if found then
    perform conveyor.add_group_breaker(of_name, its_group), conveyor.wake(new.queue_name);
    update conveyor.breakers set retry_at = clock_timestamp() + cooldown, cooldowns = 1
    where (queue_name, job_name, group_name) = (new.queue_name, new.job_name, its_group);
  end if;
  return null;
end $$;

create trigger breaker_opened after insert on conveyor.paused_job_names
  for each row when (new.hold = 'breaker') execute function conveyor.on_breaker_opened();
create trigger breaker_opened after insert on conveyor.paused_groups
  for each row when (new.hold = 'breaker' and new.paused_by <> 'breaker') execute function conveyor.on_breaker_opened();

-- However its pause ends, a person's resume included, a breaker starts afresh.
create function conveyor.on_breaker_closed() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  its_group constant text := conveyor.group_of(old);
begin
  update conveyor.breakers
  set closed_at = clock_timestamp(), canary_id = null, cooldowns = null,
      retry_at = case when its_group <> '__all__' then clock_timestamp() + ramp + within end
  where (queue_name, job_name, group_name) = (old.queue_name, old.job_name, its_group);
  delete from conveyor.breaker_failures where (queue_name, job_name, group_name) = (old.queue_name, old.job_name, its_group);
  return null;
end $$;

create trigger breaker_closed after delete on conveyor.paused_job_names
  for each row when (old.hold = 'breaker') execute function conveyor.on_breaker_closed();
create trigger breaker_closed after delete on conveyor.paused_groups
  for each row when (old.hold = 'breaker') execute function conveyor.on_breaker_closed();

-- A setting that is left out stays as it is; the arguments' defaults stand for "left out". Null clears
-- the ramp, and gives any other setting its default. These are the only defaults that a breaker has.
-- For `per_group`, null means "left out". When it changes, whatever is open still closes in the usual way.
create function conveyor.set_breaker(
  queue_name text, job_name text, failures integer default -2147483648, within interval default '-2147483648 s',
  cooldown interval default '-2147483648 s', ramp interval default '-2147483648 s', actor text default null,
  per_group boolean default null
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set jit = off as $$
declare
  same constant interval := '-2147483648 s';
  fresh constant conveyor.breakers := jsonb_populate_record(null::conveyor.breakers, jsonb_build_object(
    'queue_name', queue_name, 'job_name', job_name, 'group_name', '__all__', 'trips', 0, 'per_group', false,
    'failures', 5, 'within', '1 min', 'cooldown', '30 s', 'ramp', '1 min'));
  is_new boolean;
  old conveyor.breakers;
begin
  insert into conveyor.breakers values (fresh.*) on conflict do nothing;
  is_new := found;
  select * into old from conveyor.breakers b
  where (b.queue_name, b.job_name, b.group_name) = (fresh.queue_name, fresh.job_name, '__all__') for update;
  failures := case failures when -2147483648 then old.failures else coalesce(failures, fresh.failures) end;
  within := case within when same then old.within else coalesce(within, fresh.within) end;
  cooldown := case cooldown when same then old.cooldown else coalesce(cooldown, fresh.cooldown) end;
  ramp := case ramp when same then old.ramp else coalesce(ramp, '0') end;
  per_group := coalesce(per_group, old.per_group);
  if not is_new and (failures, within, cooldown, ramp, per_group)
                  = (old.failures, old.within, old.cooldown, old.ramp, old.per_group) then
    return;
  end if;
  update conveyor.breakers b
  set (failures, within, cooldown, ramp) = (set_breaker.failures, set_breaker.within, set_breaker.cooldown, set_breaker.ramp),
      per_group = set_breaker.per_group,
      -- An open breaker's wait follows the new cooldown.
      retry_at = case when canary_id is not null or group_name <> '__all__' and cooldowns is null then retry_at
        else retry_at + (set_breaker.cooldown - old.cooldown) * coalesce(cooldowns, 2 ^ least(trips - 1, 4)) end
  where (b.queue_name, b.job_name) = (old.queue_name, old.job_name);
  perform conveyor.check_breaker(queue_name, job_name), conveyor.act_as(actor, null);
  perform conveyor.warn_if_unknown('breaker', queue_name, job_name),
          conveyor.record('breaker', queue_name, job_name, format(
    '%s failures within %s s%s; cooldown %s s', failures, date_part('epoch', within),
    case when per_group then ', for each group' end, date_part('epoch', cooldown)));
  perform conveyor.act_as(null, null);
end $$;

-- Nothing else would lift its pauses, so this does.
create function conveyor.clear_breaker(queue_name text, job_name text, actor text default null) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
  groups text[];
begin
  delete from conveyor.breakers b
  where (b.queue_name, b.job_name, b.group_name) = (clear_breaker.queue_name, clear_breaker.job_name, '__all__');
  if not found then
    return false;
  end if;
  with cleared as (  -- With the name's row gone, no group can be added.
    delete from conveyor.breakers b where (b.queue_name, b.job_name) = (clear_breaker.queue_name, clear_breaker.job_name)
    returning group_name)
  select array_agg(group_name) into groups from cleared;
  delete from conveyor.breaker_failures f
  where (f.queue_name, f.job_name) = (clear_breaker.queue_name, clear_breaker.job_name);
  -- The groups come first, so that the barrier of every queue is taken only at the end of the commit.
  perform conveyor.act_as(actor, 'the breaker was cleared');
  delete from conveyor.paused_groups p where p.group_name = any (groups)
    and ((p.queue_name, p.job_name, hold) = (clear_breaker.queue_name, clear_breaker.job_name, 'breaker')) is true;
  perform conveyor.record('breaker', queue_name, job_name, 'cleared');
  perform conveyor.resume(queue_name, job_name, 'the breaker was cleared', 'breaker', actor => actor);
  return true;
end $$;

revoke execute on function conveyor.set_breaker, conveyor.clear_breaker from public;
