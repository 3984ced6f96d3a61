-- Every routine, view and trigger of the schema, in the order of their creation.
with objects (class, oid, kind, name, shape, definition, state, depender_class, depender) as (
  select 'pg_proc'::regclass, p.oid, case prokind when 'p' then 'procedure' else 'function' end,
         p.oid::regprocedure::text,
         array[concat(prokind, pg_get_function_arguments(p.oid), ' -> ', pg_get_function_result(p.oid))],
         pg_get_functiondef(p.oid),
         case when has_function_privilege('public', p.oid, 'execute') then 'public' else 'private' end,
         'pg_proc'::regclass, p.oid
  from pg_proc p where pronamespace = 'conveyor'::regnamespace
  union all
  select 'pg_class', c.oid, 'view', c.oid::regclass::text,
         array(select concat_ws(' ', attname, format_type(atttypid, atttypmod), attcollation::regcollation)
               from pg_attribute where attrelid = c.oid order by attnum),
         concat(reloptions, pg_get_viewdef(c.oid)), '', 'pg_rewrite', r.oid
  from pg_class c join pg_rewrite r on r.ev_class = c.oid
  where relkind = 'v' and relnamespace in ('conveyor'::regnamespace, 'public'::regnamespace)
  union all
  select 'pg_trigger', oid, 'trigger', format('%I on %s', tgname, tgrelid::regclass),
         array[pg_get_triggerdef(oid)], '', tgenabled::text, 'pg_trigger', oid
  from pg_trigger where not tgisinternal)
select kind, name, shape, definition, state, quote_nullable(obj_description(oid, class::name)) as comment,
  array(select distinct coalesce(
          -- To use a view's column or its row type is to use the view.
          (select used.kind || ' ' || used.name from objects used
           where (used.class, used.oid) = (refclassid, refobjid)
              or refclassid = 'pg_type'::regclass and used.kind = 'view'
                 and exists (select from pg_type where typrelid = used.oid and refobjid in (pg_type.oid, typarray))),
          pg_describe_object(refclassid, refobjid, refobjsubid))
        from pg_depend where (classid, objid) = (depender_class, depender)) as uses
from objects order by oid
