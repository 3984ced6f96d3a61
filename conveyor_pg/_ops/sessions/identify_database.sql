-- Unlike the system identifier, a server's start time tells it from a copy that was made of it.
select pg_postmaster_start_time(), current_database()::text
