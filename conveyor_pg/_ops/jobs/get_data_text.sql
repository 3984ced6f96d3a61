-- A payload digit for digit, or null if it is longer than `most` bytes.
select case when pg_column_size(data) > 8 * %(most)s::integer then null
            when octet_length(data::text) <= %(most)s::integer then data::text end
from conveyor.jobs where id = %(id)s
