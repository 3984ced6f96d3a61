-- Written by `make revision`. To change it, or to settle a merge conflict, run that again.

create function conveyor.set_breaker(
  queue_name text, job_name text, failures integer default 5, within interval default '1 min',
  cooldown interval default '30 s', ramp interval default '1 min', actor text default null
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  insert into conveyor.breakers as b values (queue_name, job_name, failures, within, cooldown, ramp)
  on conflict on constraint breakers_pkey do update
  set (failures, within, cooldown, ramp) = (excluded.failures, excluded.within, excluded.cooldown, excluded.ramp)
  where (b.failures, b.within, b.cooldown, b.ramp)
        <> (excluded.failures, excluded.within, excluded.cooldown, excluded.ramp);
  if found then
    perform conveyor.act_as(actor, null);
    perform conveyor.warn_if_unknown('breaker', queue_name, job_name),
            conveyor.record('breaker', queue_name, job_name, format(
      '%s failures within %s s; cooldown %s s', failures, date_part('epoch', within), date_part('epoch', cooldown)));
    perform conveyor.act_as(null, null);
  end if;
end $$;
revoke execute on function conveyor.set_breaker(text,text,integer,interval,interval,interval,text) from public;
