-- Limits on concurrency and on the rate of starts, as people set them. admission.sql enforces them.

create function conveyor.rate_period(rate text) returns float8 language sql immutable
  return coalesce(substring(rate from '/ *([1-9][0-9]{0,4})')::integer, 1)::float8 * case
    when rate !~ '^[1-9][0-9]{0,8} */ *([1-9][0-9]{0,4})? *[a-z]+$' then null
    when rate ~ '[^a-z](s|secs?|seconds?)$' then 1
    when rate ~ '[^a-z](m|mins?|minutes?)$' then 60
    when rate ~ '[^a-z](h|hours?)$' then 3600
    when rate ~ '[^a-z](d|days?)$' then 86400 end;

-- Rewrites a rate such as '1,000 jobs per hr' as one that rate_period() reads. Null if it is no rate.
create function conveyor.plain_rate(typed text) returns text language plpgsql immutable as $$
declare
  spelt constant text := btrim(regexp_replace(lower(typed collate "C"), E'(\\s|\xc2\xa0)+', ' ', 'g'));
  part constant text[] := regexp_match(
    regexp_replace(spelt, ' ?(?:r|req|q|t|j)p([smhd])$', '/\1'),
    '^([1-9][0-9]*|[1-9][0-9]{0,2}(?:[,_][0-9]{3})+)(?: ?(?:jobs?|calls?|requests?|reqs?|starts?|times?|x))?'
    '(?: ?/ ?| (?:per|an?|each|every|in) )([1-9][0-9]{0,4})? ?([a-z]+)$');
  count constant text := translate(part[1], ',_', '');
  plain constant text := count || '/' || case
    when part[3] ~ '^(w|wks?|weeks?)$' then 7 * coalesce(part[2], '1')::integer || 'd'
    when part[3] ~ '^hrs?$' then concat(part[2], 'h')
    else concat(part[2], part[3]) end;
begin
  return case when typed collate "C" ~ '[^A-Za-z]M\s*$' then null  -- a minute, or a month?
              when conveyor.rate_period(spelt) is not null then spelt
              when conveyor.rate_period(plain) is not null then plain end;
end $$;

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

-- Names and groups have their limits in two tables, which share the routines below. A limit's
-- `subject` is its job name or its group, and `field` is the column that holds it.
create function conveyor.check_limit_key(queue text, field text, subject text) returns void language sql as $$
  select conveyor.check_one_queue(queue, '__all__'), conveyor.check_pause_name(field, subject)
$$;

create function conveyor.record_limit_change(queue text, field text, subject text, detail text) returns void
language sql as $$
  select conveyor.record('limit', queue, case field when 'job_name' then subject else '__all__' end, detail,
                         case field when 'group_name' then subject end)
$$;

create function conveyor.record_limit() returns trigger language plpgsql
security definer set search_path = pg_catalog, pg_temp as $$
declare
  field constant text := case tg_table_name when 'limits' then 'job_name' else 'group_name' end;
  subject constant text := to_jsonb(new) ->> field;
  old_subject constant text := to_jsonb(old) ->> field;
begin
  if tg_when = 'BEFORE' and tg_op <> 'TRUNCATE' then
    perform conveyor.check_limit_key(new.queue_name, field, subject);
    if new.concurrency is null and new.rate is null then
      raise check_violation using message = 'a limit needs a concurrency, a rate, or both';
    elsif new.rate is not null and conveyor.plain_rate(new.rate) is null then
      raise check_violation using message = format(
        'rate %s is not a rate: write a whole number and a period, like "100/s", "600/min", "1/5s" or "500 per hour"',
        to_json(left(new.rate, 60)));
    end if;
    new.rate := conveyor.plain_rate(new.rate);
    return new;
  elsif tg_op = 'TRUNCATE' then
    execute format('select conveyor.record_limit_change(queue_name, $1, %I, $2) from conveyor.%I', field, tg_table_name)
    using field, 'cleared';
  elsif new is distinct from old then
    if tg_op <> 'INSERT' and (old.queue_name, old_subject) is distinct from (new.queue_name, subject) then
      perform conveyor.record_limit_change(old.queue_name, field, old_subject, 'cleared');
    end if;
    if tg_op <> 'DELETE' then
      perform case when field = 'job_name' or subject = '__all__' then conveyor.warn_if_unknown('limit', new.queue_name, subject)
                   else conveyor.warn_if_unknown_group('limit', new.queue_name, '__all__', subject) end,
              conveyor.record_limit_change(new.queue_name, field, subject,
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

-- A setting that is left out stays as it is, and null clears one. The lowest integer and '(unchanged)'
-- stand for "left out". A limit with nothing left in it is removed. Returns the table's row as it now is.
create function conveyor.change_limit(
  nothing anyelement, field text, queue text, subject text, concurrency integer, rate text, actor text
) returns anyelement language plpgsql set enable_seqscan = off set jit = off as $$
declare
  keeps_concurrency constant boolean := concurrency is not distinct from -2147483648;
  keeps_rate constant boolean := rate is not distinct from '(unchanged)';
  this_row constant text := format('from %s where (queue_name, %I) = ($1, $2)', pg_typeof(nothing), field);
  result alias for $0;
begin
  perform conveyor.check_limit_key(queue, field, subject);
  if keeps_concurrency and keeps_rate then
    raise check_violation using message = 'a limit needs a concurrency, a rate, or both';
  end if;
  perform conveyor.act_as(actor, null);
  execute format('select * %s for update', this_row) into result using queue, subject;
  concurrency := case when keeps_concurrency then result.concurrency else concurrency end;
  rate := case when keeps_rate then result.rate else rate end;
  if concurrency is null and rate is null then
    if result.queue_name is not null then
      execute 'delete ' || this_row using queue, subject;
    end if;
    select queue, subject into result;
  else
    -- Someone else may have made this limit since the look above.
    execute format('insert into %s as l values ($1, $2, $3, $4) on conflict (queue_name, %I) do update
                    set concurrency = case when $5 then l.concurrency else excluded.concurrency end,
                        rate = case when $6 then l.rate else excluded.rate end
                    returning *', pg_typeof(nothing), field)
    into result using queue, subject, concurrency, rate, keeps_concurrency, keeps_rate;
  end if;
  perform conveyor.act_as(null, null);
  return result;
end $$;

create function conveyor.set_limit(
  queue_name text, job_name text default '__all__', concurrency integer default -2147483648,
  rate text default '(unchanged)', actor text default null
) returns conveyor.limits language sql as $$
  select conveyor.change_limit(null::conveyor.limits, 'job_name', queue_name, job_name, concurrency, rate, actor)
$$;

create function conveyor.limits_covering(queue text, name text) returns setof conveyor.limits language sql stable as $$
  select l.* from conveyor.covering_targets(queue, name), lateral (
    select * from conveyor.limits where (queue_name, job_name) = (wide_queue, wide_name) offset 0) l
$$;
