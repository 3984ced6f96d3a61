-- Written by `make revision`. To change it, or to settle a merge conflict, run that again.

-- A null setting is one that was left out. These are the only defaults: every client sends null.
create function conveyor.set_breaker(
  queue_name text, job_name text, failures integer default null, within interval default null,
  cooldown interval default null, ramp interval default null, actor text default null
) returns void language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
  failures := coalesce(failures, 5);
  within := coalesce(within, '1 min');
  cooldown := coalesce(cooldown, '30 s');
  ramp := coalesce(ramp, '1 min');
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
