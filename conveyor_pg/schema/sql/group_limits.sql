-- Limits for each group, as people set them. They are checked and recorded by the routines of limits.sql.

create table conveyor.group_limits (
  queue_name  text collate "C",
  group_name  text collate "C" default '__all__',  -- '__all__' is the default for each group
  concurrency conveyor.allowance,
  rate        text,
  period      float8 generated always as (conveyor.rate_period(rate)) stored,
  per_second  float8 generated always as (split_part(rate, '/', 1)::float8 / conveyor.rate_period(rate)) stored,
  primary key (queue_name, group_name)
);
comment on table conveyor.group_limits is 'conveyor-pg: how many jobs of each group may run at once, and how fast they may start';

create trigger prepare before insert or update on conveyor.group_limits
  for each row execute function conveyor.record_limit();
create trigger record after insert or update or delete on conveyor.group_limits
  for each row execute function conveyor.record_limit();
create trigger record_truncate before truncate on conveyor.group_limits execute function conveyor.record_limit();

create function conveyor.set_group_limit(
  queue_name text, group_name text default '__all__', concurrency integer default -2147483648,
  rate text default '(unchanged)', actor text default null
) returns conveyor.group_limits language sql as $$
  select conveyor.change_limit(null::conveyor.group_limits, 'group_name', queue_name, group_name, concurrency, rate, actor)
$$;

-- Whether any of these groups has a limit. It spares a claim the gates of groups that have none.
create function conveyor.may_be_limited(queue text, groups text[]) returns boolean language plpgsql stable as $$
begin
  return exists (select from unnest('__all__'::text || groups) wanted, lateral (
    select from conveyor.group_limits where (queue_name, group_name) = (queue, wanted) offset 0) own);
end $$;

-- The limit that applies to a group. A setting that its own row leaves empty comes from the default.
create function conveyor.limit_of_group(queue text, wanted text)
returns table (concurrency integer, rate text, period float8, per_second float8) language sql stable as $$
  select coalesce(own.concurrency, usual.concurrency), coalesce(own.rate, usual.rate),
         coalesce(own.period, usual.period), coalesce(own.per_second, usual.per_second)
  from (select) one
  left join lateral (select * from conveyor.group_limits where (queue_name, group_name) = (queue, wanted) offset 0) own on true
  left join lateral (select * from conveyor.group_limits where (queue_name, group_name) = (queue, '__all__') offset 0) usual on true
$$;
