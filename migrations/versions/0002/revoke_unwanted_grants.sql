-- Default privileges may have given our view and our private functions to roles that have no part.
select conveyor.revoke_unwanted_grants();
