-- The start of each payload that is cheap to read, and the most bytes that the whole job can unpack to. Neither
-- needs a large value to be read: its stored size is in the row, and compression never does better than 256 to 1.
select id, case when sizes.data <= %(largest)s then left(j.data::text, %(length)s) end, sizes.whole
from conveyor.jobs j, lateral (
  select max(size) filter (where place = 1) as data, sum(size)::bigint as whole from (
    select place, coalesce(stored::bigint * case when method is null then 1 else 256 end, 0) as size from (values
      (1, pg_column_size(j.data), pg_column_compression(j.data)),
      (2, pg_column_size(j.result), pg_column_compression(j.result)),
      (3, pg_column_size(j.errors), pg_column_compression(j.errors)),
      (4, pg_column_size(j.progress), pg_column_compression(j.progress)),
      (5, pg_column_size(j.logs), pg_column_compression(j.logs))) fields (place, stored, method)) bounds) sizes
where id = any (%(ids)s::bigint[])
