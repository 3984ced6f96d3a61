-- An age is measured by the server's clock, which wrote the jobs' times.
select date_part('epoch', statement_timestamp())
