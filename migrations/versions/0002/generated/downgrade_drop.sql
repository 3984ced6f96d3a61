-- Written by `make revision`. To change it, or to settle a merge conflict, run that again.

drop function conveyor.revoke_unwanted_grants();

drop function conveyor.unwanted_grants();

drop trigger skip_known on conveyor.conveyor_pg_version;

drop function conveyor.skip_known_version();

drop function conveyor.explain_key_wait(bigint);

drop function conveyor.explain_child_failure(bigint);

drop function conveyor.explain_turn(bigint,text[],bigint);

drop function conveyor.count_ahead_in_group(text,text,integer,bigint,integer);

drop function conveyor.count_other_groups(text,text,integer);

drop function conveyor.explain_group(bigint);

drop function conveyor.describe_limit(integer,text);

drop function conveyor.describe_making(text,text,timestamp with time zone,text);

drop procedure conveyor.wait_until_group_idle(text,text,text,interval);

drop procedure conveyor.wait_for_jobs(text,text,text,interval);

drop function conveyor.running_jobs_of(text,text,text,interval);

drop function conveyor.demand(text,integer);

drop function conveyor.has_jobs_to_judge(text);

drop function conveyor.is_breaker_due(text);

drop function conveyor.may_have_job_to_try(text,text,text);

drop function conveyor.is_expiry_awaited(text);

drop function conveyor.offers(text,integer,boolean);

drop function conveyor.offers_of_name(text,text,integer,boolean);

drop function conveyor.offers_of_lane(text,text,text,integer,boolean);

drop function conveyor.group_lets_start(text,text,text,boolean,bigint,boolean);

drop function conveyor.room_in_lane(text,text,text,boolean);

drop function conveyor.headroom(text,text,text);

drop function conveyor.most_passed_over();

drop function conveyor.get_run_times(text,text,interval,timestamp with time zone,integer);

drop function conveyor.get_activity(text,text,interval,interval,integer,boolean);

drop function conveyor.sample_uncounted(text,text,timestamp with time zone,interval,boolean);

drop function conveyor.uncounted_from(text,timestamp with time zone);

drop view conveyor.pause_status;

drop function conveyor.sum_paused(conveyor.crowd[]);

drop view conveyor.backlog;

drop function conveyor.sum_backlog(conveyor.crowd[]);

drop function conveyor.find_due_schedules();

drop function conveyor.count_unblocked();

drop function conveyor.waiting_since(text,text,integer);

drop function conveyor.count_backlog(text,conveyor.crowd[]);

drop function conveyor.count_grouped_around(text,conveyor.crowd[]);

drop function conveyor.names_around(conveyor.crowd[],text,text);

drop function conveyor.crowds_in(conveyor.crowd[],text);

drop function conveyor.estimate_crowds();

drop function conveyor.standing_of(text,text,text,boolean);

drop function conveyor.count_group_totals();

drop view conveyor.group_pause_status;

drop function conveyor.count_covered(text,text,text,boolean);

drop function conveyor.get_groups(text,integer,text);

drop function conveyor.count_grouped(text);

drop function conveyor.group_standings(text);

drop function conveyor.has_groups(text);

drop function conveyor.is_group_held(text,text,text);

drop function conveyor.failed_job_of(text,text);

drop function conveyor.delete_unlocked(tid[],integer);

drop function conveyor.prune_jobs(text,text,interval,timestamp with time zone,interval,text,timestamp with time zone);

drop function conveyor.change_jobs(text,bigint[],jsonb,boolean);

drop function conveyor.reach_of(text,bigint[],text[]);

drop function conveyor.matching_among(bigint[],jsonb);

drop function conveyor.scan_jobs(jsonb,bigint[],bigint,bigint,integer,double precision);

drop function conveyor.find_candidates(jsonb,bigint,bigint,integer,integer,integer);

drop function conveyor.read_an_index(jsonb,integer);

drop function conveyor.read_index_on_data(jsonb,integer);

drop function conveyor.job_matches(conveyor.jobs,jsonb);

drop function conveyor.job_time(conveyor.jobs);

drop function conveyor.error_type(conveyor.jobs);

drop function conveyor.count_finished_jobs(text,interval);

drop function conveyor.set_endings_aside(tid[],integer);

drop function conveyor.counted_until(text);

drop function conveyor.record_statistics(text,conveyor.sampled_job[]);

drop function conveyor.sample_finished(text,text,text,timestamp with time zone,timestamp with time zone,interval);

drop function conveyor.finished_between(text,text,text,timestamp with time zone,timestamp with time zone);

drop function conveyor.tally(conveyor.sampled_job[],interval);

drop function conveyor.percentile(jsonb,numeric);

drop function conveyor.add_histograms(jsonb[]);

drop function conveyor.bin_of(interval);

drop function conveyor.resolutions();

drop function conveyor.is_evidence(bigint,bigint);

drop function conveyor.least_crowd();

drop function conveyor.sample_pages();

drop function conveyor.pick_places(integer,integer);

drop view conveyor.job_times;

drop function conveyor.warn_if_unknown_group(text,text,text,text);

drop function conveyor.groups_near(text,text,integer);

drop function conveyor.queues_of(text);

drop procedure conveyor.fetch_from_queues(text,jsonb,integer,bigint[],bigint[],jsonb,jsonb,boolean,text);

drop function conveyor.settle_and_claim_several(text,jsonb,integer,bigint[],bigint[],jsonb,jsonb,boolean);

drop procedure conveyor.fetch_next_jobs(text,text,integer,integer,bigint,bigint[],bigint[],jsonb,jsonb,text,boolean,boolean,double precision[],bigint);

drop function conveyor.settle_and_claim(text,text,integer,integer,bigint,bigint[],bigint[],jsonb,jsonb,boolean,boolean,double precision[],bigint);

drop function conveyor.next_group_check(text);

drop function conveyor.find_due_work(text,text);

drop function conveyor.claim_jobs(text,text,integer,integer,bigint,boolean,double precision[],bigint,bigint[],bigint[],jsonb);

drop function conveyor.sweep_groups(text,text,text);

drop function conveyor.sweep_gates(text,text);

drop function conveyor.sweep_tickets(text,text);

drop function conveyor.claim_batches(conveyor.claimant,boolean,boolean,integer,integer,bigint,double precision[]);

drop function conveyor.fill_group_batches(conveyor.claimant,boolean,text[],bigint[],integer,integer,double precision[]);

drop function conveyor.may_be_gathering(text,text);

drop function conveyor.gathered_names(conveyor.claimant);

drop function conveyor.gathers_until(text,jsonb,text,text);

drop function conveyor.batch_rule(jsonb,text);

drop function conveyor.take_turns(conveyor.claimant,boolean,integer,integer,bigint,double precision[]);

drop function conveyor.room_for_ticket(conveyor.claimant,conveyor.tickets,integer);

drop function conveyor.serve_ungrouped(conveyor.claimant,boolean,integer,bigint,integer,bigint);

drop function conveyor.serve_canaries(conveyor.claimant,conveyor.group_rules,integer);

drop function conveyor.serve_groups(conveyor.claimant,conveyor.group_rules,text[],integer,double precision,double precision,integer,integer,text[],conveyor.gate[]);

drop function conveyor.owes_rival(conveyor.claimant,text,integer,bigint);

drop function conveyor.start_chosen(conveyor.claimant,conveyor.group_rules,tid[],text[],conveyor.gate[]);

drop function conveyor.redeem_tickets(conveyor.claimant,text[],integer,double precision,double precision,integer);

drop function conveyor.next_tickets(conveyor.claimant,text[],integer,double precision,bigint,integer,boolean);

drop function conveyor.start_jobs(conveyor.claimant,tid[],timestamp with time zone);

drop function conveyor.started_jobs(text[]);

drop function conveyor.write_jobs(text,tid[],timestamp with time zone,jsonb,bigint[],bigint[],jsonb);

drop function conveyor.claim_details(jsonb,text,timestamp with time zone);

drop function conveyor.apply_definitions(jsonb,tid[]);

drop function conveyor.try_lock_breaker(text,text,text);

drop function conveyor.tend_breaker(conveyor.breakers);

drop function conveyor.forget_group(conveyor.breakers);

drop function conveyor.may_have_jobs(text,text,text);

drop function conveyor.next_breaker_look(text);

drop function conveyor.breaker_steps(text);

drop function conveyor.count_failures(text,text,jsonb);

drop function conveyor.has_failed_enough(text,text,text,integer,interval);

drop function conveyor.set_breaker(text,text,integer,interval,interval,interval,text,boolean);

drop trigger breaker_closed on conveyor.paused_groups;

drop trigger breaker_opened on conveyor.paused_groups;

drop trigger breaker_opened on conveyor.paused_job_names;

drop function conveyor.on_breaker_opened();

drop function conveyor.add_group_breaker(conveyor.breakers,text);

drop function conveyor.check_breaker(text,text,text);

drop view conveyor.group_breaker_status;

drop view conveyor.breaker_status;

drop view conveyor.breaker_states;

drop function conveyor.pause_from_handler(text,bigint,bigint,interval,text,boolean);

drop function conveyor.admit_jobs(conveyor.claimant,integer,integer,bigint,bigint);

drop function conveyor.share_room(conveyor.claimant,text,conveyor.candidate[],integer);

drop function conveyor.has_choosy_workers(text,timestamp with time zone);

drop function conveyor.lock_candidates(conveyor.claimant,conveyor.gate[],integer,integer,bigint);

drop function conveyor.advance_ramps(conveyor.claimant,timestamp with time zone);

drop function conveyor.charge_gates(text,conveyor.gate[],text[],text[],timestamp with time zone);

drop function conveyor.group_gates(text,text[],boolean,timestamp with time zone);

drop function conveyor.gates(text,text[],timestamp with time zone);

drop function conveyor.gate_for(text,text,text,bigint,double precision,double precision,timestamp with time zone);

drop function conveyor.group_canary(text,text,integer,text,text);

drop function conveyor.let_through(text,text,text,integer,text);

drop function conveyor.issue_canaries(text,text,integer,anyelement,text);

drop function conveyor.front_of_name(text,text,integer);

drop function conveyor.front_of_group(text,text,text,integer);

drop function conveyor.pass_frees(conveyor.canaries,text,text);

drop function conveyor.is_held_only_by(text,text,text,text,text);

drop function conveyor.spend_passes(bigint[]);

drop function conveyor.list_ramps(text);

drop function conveyor.start_ramp(text,text,interval,text);

drop function conveyor.stop_ramps(anyelement);

drop view conveyor.ramp_status;

drop function conveyor.limit_of_group(text,text);

drop function conveyor.may_be_limited(text,text[]);

drop function conveyor.set_group_limit(text,text,integer,text,text);

drop trigger record_truncate on conveyor.group_limits;

drop trigger record on conveyor.group_limits;

drop trigger prepare on conveyor.group_limits;

drop function conveyor.limits_covering(text,text);

drop function conveyor.set_limit(text,text,integer,text,text);

drop function conveyor.change_limit(anyelement,text,text,text,integer,text,text);

drop function conveyor.record_limit_change(text,text,text,text);

drop function conveyor.check_limit_key(text,text,text);

drop function conveyor.plain_rate(text);

drop function conveyor.lock_newest(conveyor.claimant,text[],integer,integer,bigint);

drop function conveyor.lock_next_jobs(conveyor.claimant,text[],integer,integer,bigint,bigint);

drop function conveyor.can_take_better(conveyor.claimant,text[],integer);

drop function conveyor.first_before(text,bigint);

drop function conveyor.lock_stretch(conveyor.claimant,text[],integer,bigint,integer,integer,tid[]);

drop function conveyor.lock_of_name(conveyor.claimant,integer,integer,bigint,bigint);

drop function conveyor.lock_by_name(conveyor.claimant,conveyor.head[],integer,tid[]);

drop function conveyor.live_head(text,conveyor.head);

drop function conveyor.head_after(conveyor.claimant,conveyor.head);

drop function conveyor.place_for(conveyor.claimant,bigint);

drop function conveyor.has_runnable_name(conveyor.claimant,text[]);

drop function conveyor.takes_name(conveyor.claimant,text);

drop function conveyor.is_held_for(conveyor.claimant,text);

drop function conveyor.may_take(conveyor.claimant,conveyor.jobs);

drop function conveyor.due_schedules(text,timestamp with time zone,text,integer);

drop function conveyor.tick_adds_job(conveyor.schedules);

drop function conveyor.set_schedules(text,text,bigint,jsonb);

drop function conveyor.save_schedule(text,jsonb,text,boolean,boolean);

drop function conveyor.children_by_state(bigint[],text[],integer,integer);

drop function conveyor.child_ids(bigint);

drop function conveyor.read_payloads(bigint[],text[],integer,boolean);

drop function conveyor.update_job(text,bigint,jsonb,boolean);

drop function conveyor.objection_to_edit(conveyor.jobs,conveyor.jobs,text[]);

drop function conveyor.restart_afresh(bigint[],boolean);

drop function conveyor.forget_steps(bigint[]);

drop function conveyor.promote_job(text,bigint);

drop function conveyor.end_waits(bigint,text,text);

drop function conveyor.explain_waits(bigint);

drop function conveyor.has_worked_up_to_a_wait(bigint);

drop function conveyor.count_steps(bigint);

drop function conveyor.awaited_steps(bigint);

drop function conveyor.remove_with_flows(bigint[],text[],text);

drop function conveyor.removable_jobs(bigint[],text[],text);

drop function conveyor.restart_with_flows(bigint[],boolean);

drop function conveyor.jobs_to_restart(bigint[],boolean);

drop function conveyor.keeps_its_time(conveyor.jobs);

drop function conveyor.may_restart(conveyor.jobs,boolean);

drop function conveyor.may_read_results(bigint);

drop function conveyor.unfinished_among(bigint[]);

drop function conveyor.lock_jobs(bigint[],bigint[]);

drop function conveyor.common_ids(bigint[],bigint[]);

drop trigger deleted on conveyor.jobs;

drop trigger changed on conveyor.jobs;

drop function conveyor.is_unwatched();

drop trigger inserted on conveyor.jobs;

drop function conveyor.on_jobs_inserted();

drop function conveyor.opens_insert(bigint);

drop function conveyor.follow_group_change(conveyor.jobs,conveyor.jobs);

drop function conveyor.hold_of_job(bigint);

drop function conveyor.check_group(text,boolean);

drop function conveyor.judge_jobs(bigint[]);

drop function conveyor.hold_back(bigint[]);

drop function conveyor.child_error(bigint);

drop function conveyor.has_failed_for_child(conveyor.jobs);

drop function conveyor.with_passed_result(bigint,text,jsonb);

drop function conveyor.child_to_blame(bigint);

drop function conveyor.must_wait_for_children(bigint,text);

drop function conveyor.fails_with_child(text);

drop function conveyor.unfinished_child(bigint);

drop function conveyor.child_in(bigint,text[]);

drop function conveyor.recheck_key(conveyor.jobs);

drop function conveyor.disown_step_children(bigint[]);

drop function conveyor.reopen_steps(conveyor.jobs);

drop function conveyor.children_to_restart(bigint);

drop function conveyor.uncaught_children(bigint);

drop function conveyor.uncaught_steps(bigint);

drop function conveyor.take_children_step(bigint,bigint,text,text);

drop function conveyor.has_children_to_collect(bigint);

drop function conveyor.awaits_only_children(bigint);

drop function conveyor.have_finished(bigint,bigint[]);

drop function conveyor.next_in_line(text,text,text,text);

drop function conveyor.job_ahead(conveyor.jobs);

drop function conveyor.debounce(text,jsonb);

drop function conveyor.keys_of_run(jsonb);

drop function conveyor.group_of_run(jsonb);

drop function conveyor.name_in_scope(jsonb);

drop function conveyor.job_with_key(text,text,text,text);

drop function conveyor.jobs_in_line(text,text,text,text,boolean,timestamp with time zone);

drop function conveyor.rank_in_line(text,timestamp with time zone,timestamp with time zone);

drop function conveyor.keys_to_lock(text,text,boolean);

drop function conveyor.insert_flows(text,bigint);

drop function conveyor.insert_merged_jobs(jsonb,integer);

drop function conveyor.insert_job(text,text,jsonb,integer,integer,jsonb,text,boolean);

drop function conveyor.jobs_in(text,jsonb);

drop function conveyor.has_expired_backlog();

drop function conveyor.count_due_expiries(text,integer);

drop function conveyor.sweep_expiries(text);

drop function conveyor.expire_jobs(bigint[]);

drop function conveyor.follow_expiry_change(conveyor.jobs,conveyor.jobs);

drop function conveyor.is_expired(text,timestamp with time zone);

drop function conveyor.due_by_name(text,text[],integer);

drop function conveyor.without_first_lines(jsonb,integer);

drop function conveyor.attempt_record(timestamp with time zone,text,jsonb);

drop function conveyor.count_lines(jsonb);

drop function conveyor.signal(bigint,text,jsonb,text);

drop trigger truncated on conveyor.jobs;

drop function conveyor.on_jobs_truncated();

drop function conveyor.wake_time(bigint,bigint);

drop trigger committing on conveyor.steps;

drop function conveyor.on_step_committing();

drop function conveyor.save_step(bigint,bigint,text,json,text);

drop function conveyor.confirm_step(bigint,bigint,text,json);

drop procedure conveyor.commit_steps(text,json,text);

drop function conveyor.exchange_steps(text,json);

drop function conveyor.is_held_while_running(bigint);

drop function conveyor.try_barriers(text,text);

drop trigger register_aliases on conveyor.other_queues;

drop trigger register_aliases on conveyor.worker_leases;

drop function conveyor.register_aliases();

drop function conveyor.is_silent(text);

drop trigger set_paused on conveyor.workers;

drop view conveyor.workers;

drop view conveyor.served_queues;

drop trigger cross_barrier_unrecorded on conveyor.paused_job_names;

drop trigger cross_barrier_unrecorded on conveyor.paused_groups;

drop function conveyor.cross_barrier_unrecorded();

drop trigger cross_barrier on conveyor.pause_history;

drop trigger defer_barrier on conveyor.pause_history;

drop function conveyor.take_barrier(text,text,boolean);

drop function conveyor.prune_history(bigint);

drop function conveyor.history_after(bigint,integer);

drop function conveyor.history_id_at(timestamp with time zone);

drop function conveyor.latest_group_history(text,text,text,integer);

drop function conveyor.latest_history(text,text,integer,integer);

drop function conveyor.kind_of_entry(text,text);

drop function conveyor.record(text,text,text,text,text);

drop trigger record_truncate on conveyor.paused_groups;

drop trigger record_change on conveyor.paused_groups;

drop trigger record on conveyor.paused_groups;

drop trigger record_truncate on conveyor.paused_job_names;

drop trigger record_change on conveyor.paused_job_names;

drop trigger record on conveyor.paused_job_names;

drop function conveyor.record_pause_end(anyelement);

drop function conveyor.next_pause_expiry();

drop function conveyor.resume_group(text,text,text,text,text,boolean,text,interval);

drop function conveyor.pause_group(text,text,text,text,timestamp with time zone,text,text);

drop function conveyor.has_any_pause();

drop function conveyor.lift_pauses(text,text,text,text,text,boolean,text,interval);

drop function conveyor.add_pause(text,text,text,text,timestamp with time zone,text,text);

drop function conveyor.try_lock_pause(text,text,text,text);

drop trigger prepare_change on conveyor.paused_groups;

drop trigger prepare on conveyor.paused_groups;

drop function conveyor.is_order_hold(text,text);

drop function conveyor.list_group_pauses(text,text,text,integer);

drop function conveyor.pauses_holding(text,text,text);

drop function conveyor.group_pauses_covering(text,text,text);

drop trigger prepare_change on conveyor.paused_job_names;

drop trigger prepare on conveyor.paused_job_names;

drop function conveyor.is_copy(timestamp with time zone);

drop function conveyor.is_replicating();

drop function conveyor.later_end(timestamp with time zone,timestamp with time zone);

drop function conveyor.count_in_transaction(text);

drop function conveyor.check_one_group(text);

drop function conveyor.describe_target(text,text,text);

drop function conveyor.group_of(anyelement);

drop function conveyor.held_names(text);

drop function conveyor.is_held(text,text);

drop function conveyor.pauses_covering(text,text);

drop function conveyor.pause_targets(text,text);

drop function conveyor.intersects(text,text,text,text);

drop function conveyor.covering_targets(text,text);

drop function conveyor.name_covers(text,text,text);

drop function conveyor.stored_names(text,text);

drop function conveyor.pausable_names(text,text);

drop function conveyor.release_groups(text,bigint[],boolean);

drop function conveyor.run_group_checks(text);

drop function conveyor.issue_tickets(text,text[]);

drop function conveyor.recheck_groups_at(text,text[],timestamp with time zone[]);

drop function conveyor.recheck_groups(text,text);

drop function conveyor.lanes_of(text,text);

drop function conveyor.first_check(text,text,timestamp with time zone);

drop function conveyor.tickets_of(text,text,integer,double precision);

drop function conveyor.count_running(text,text);

drop function conveyor.ordered_head(text,text);

drop view conveyor.grouped_jobs;

drop function conveyor.leave_watch(text,boolean,integer,integer);

drop function conveyor.join_watch(text,boolean);

drop trigger wake_on_insert on conveyor.jobs;

drop function conveyor.remember_queue(text);

drop function conveyor.sleep_lock_class();

drop function conveyor.watch_lock_key(text,integer);

drop function conveyor.statistics_lock_key(text);

drop function conveyor.alias_lock_key();

drop function conveyor.pause_lock_key(text,text,text,text);

drop function conveyor.canary_lock_key(text);

drop function conveyor.admission_lock_key(text);

drop function conveyor.group_lock_key(text,text);

drop function conveyor.group_barrier_lock_key(text);

drop function conveyor.barrier_lock_key();

drop function conveyor.history_lock_key();

drop trigger default_options on conveyor.jobs;

drop function conveyor.default_options();

drop function conveyor.default_max_stalls();

drop function conveyor.default_max_attempts();

drop trigger delay on conveyor.jobs;

drop function conveyor.constant_state(text);
