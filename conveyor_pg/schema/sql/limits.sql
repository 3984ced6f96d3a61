-- Limits on concurrency and on the rate of starts, as people set them. admission.sql enforces them.

create function conveyor.rate_period(rate text) returns float8 language sql immutable
  return coalesce(substring(rate from '/ *([1-9][0-9]{0,4})')::integer, 1)::float8 * case
    when rate !~ '^[1-9][0-9]{0,8} */ *([1-9][0-9]{0,4})? *[a-z]+$' then null
    when rate ~ '[^a-z](s|secs?|seconds?)$' then 1
    when rate ~ '[^a-z](m|mins?|minutes?)$' then 60
    when rate ~ '[^a-z](h|hours?)$' then 3600
    when rate ~ '[^a-z](d|days?)$' then 86400 end;

create table conveyor.limits (
  queue_name  text collate "C",
  job_name    text collate "C" default '__all__',
  concurrency conveyor.allowance,
  rate        text,  -- such as '100/s' or '600/m'
  period      float8 generated always as (conveyor.rate_period(rate)) stored,
  per_second  float8 generated always as (split_part(rate, '/', 1)::float8 / conveyor.rate_period(rate)) stored,
  primary key (queue_name, job_name)
);
comment on table conveyor.limits is 'conveyor-pg: how many jobs may run at once, and how fast they may start';

create function conveyor.check_one_queue(queue text, job_name text) returns void language plpgsql as $$
begin
  if queue = '__all__' then
    raise check_violation using message = 'this applies to one queue: give its name';
  end if;
  perform conveyor.check_pause_name('queue_name', queue), conveyor.check_pause_name('job_name', job_name);
end $$;

create function conveyor.record_limit() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
begin
  if tg_when = 'BEFORE' and tg_op <> 'TRUNCATE' then
    perform conveyor.check_one_queue(new.queue_name, new.job_name);
    if new.concurrency is null and new.rate is null then
      raise check_violation using message = 'a limit needs a concurrency, a rate, or both';
    elsif new.rate is not null and conveyor.rate_period(new.rate) is null then
      raise check_violation using message = format(
        'rate %s is not a rate: write it like "100/s", "600/m", "10/5s", "500/h" or "9000/d"',
        to_json(left(new.rate, 60)));
    end if;
    return new;
  elsif tg_op = 'TRUNCATE' then
    perform conveyor.record('limit', queue_name, job_name, 'cleared') from conveyor.limits;
  elsif new is distinct from old then
    if tg_op <> 'INSERT' and (old.queue_name, old.job_name) is distinct from (new.queue_name, new.job_name) then
      perform conveyor.record('limit', old.queue_name, old.job_name, 'cleared');
    end if;
    if tg_op <> 'DELETE' then
      perform conveyor.warn_if_unknown('limit', new.queue_name, new.job_name),
              conveyor.record('limit', new.queue_name, new.job_name,
                              concat_ws(', ', 'concurrency ' || new.concurrency, 'rate ' || new.rate));
    end if;
  end if;
  return null;
end $$;

create trigger prepare before insert or update on conveyor.limits
  for each row execute function conveyor.record_limit();
create trigger record after insert or update or delete on conveyor.limits
  for each row execute function conveyor.record_limit();
create trigger record_truncate before truncate on conveyor.limits execute function conveyor.record_limit();
