"""The fixed waits, in seconds. They are read when they are used, so a test can change them."""

import dataclasses


@dataclasses.dataclass(slots=True)
class Timings:
    # Checked calls
    call_interval: float = 0.1  # between a waiting rank's looks at the clock, Ctrl-C and its peers
    least_round: float = 0.5  # once all ranks are in a call, the slowest to a round is not late
    overtime: float = 1.0  # by which such rounds may pass the call's deadline
    longest_keepalive: float = 60.0  # between the signs of life of a rank that works for all
    warn_after: float = 30.0  # the default of COMMCHECK_WARN_AFTER
    log_failure_after: float = 2.0  # if a rank cannot tell the others of its exception
    nccl_dump: float = 120.0  # for a later rank's watchdog to fire, and every rank to dump
    watch_interval: float = 0.25  # between looks for a new default group
    file_system_delay: float = 65.0  # NFS caches a directory for up to 60 s
    remove_directory: float = 2.0  # after a failure

    # The end of the process
    futures_at_exit: float = 0.05  # for work on other threads to finish
    thread_at_exit: float = 1.0  # for a thread that has been told to stop, or flushes the streams

    # The store
    store_request: float = 1.5  # for a request, once a call is failing anyway
    store_probe: float = 0.5  # the program may be waiting on its connection
    store_silent: float = 0.2  # for a request, if the last one got no answer
    store_post: float = 0.5  # for a rank's own record to arrive before it gives up
    neighbour_interval: float = 0.5  # between looks at the processes of this machine
    release_keys: float = 0.1  # a slow store leaves keys behind rather than delay the program
    store_host_linger: float = 5.0  # for ranks in a call with the store's host to read its verdict
    store_host_linger_for_others: float = 0.3  # and for the calls of other groups
    store_host_end: float = 0.05  # for its server to end, once the ranks have let go
    verdict_life: float = 10.0  # in which another rank may still lack a verdict
    failover_leader: float = 1.0  # for a subgroup's first rank to open a store
    failover_grace: float = 0.2  # for the move to that store, past the call's deadline

    # A group's first call
    host_setup: float = 2.0  # for a host's ranks to meet in their segment, or they use the store
    own_name: float = 0.2  # for DNS to say which address Gloo has

    # Links between hosts
    link_setup: float = 3.0  # for a rank's links to stand, or the group takes the store route
    link_next_address: float = 0.25  # before a listener's next address is tried as well
    link_patience: float = 3.0  # for the other machine to acknowledge, while a round waits
    link_hang_up: float = 0.05  # for the root to hear over the links that they are closed
    link_grace: float = 0.25  # for the hosts to post in the store, once a rank has given up
    link_verdict: float = 0.5  # for a verdict of the links to reach the store

    # Asking where ranks are
    mailbox_interval: float = 0.2  # the longest between a watcher's looks at a FileStore
    answer: float = 1.0  # for the watchers' answers
    report: float = 1.6  # for the rank that asks them
    follow_waits: float = 0.5  # to follow a chain of waits, beyond `answer`
    least_wait: float = 1.0  # a rank that has waited less is running, and no victim of another
    least_answer: float = 0.3  # with less, a rank on a busy machine would seem silent
    let_go: float = 0.2  # to tell the store's host that this rank has let go
    answer_life: float = 10.0  # after which nobody reads an answer any more
    forward_to_first_rank: float = 0.3  # to hand a report to rank 0
    repeat_report_after: float = 5.0  # rank 0 shows like reports once in this time
    sigterm_head_start: float = 0.2  # rank 0's, whose log is the one most often shown
    sigterm_store: float = 0.5  # for a request, once SIGTERM has come
    sigterm_after: float = 60.0  # an older fault does not explain a SIGTERM
    sigterm_stall: float = 2.0  # a job that has waited so long is reported as stalled

    # The ranks' records
    record_interval: float = 1.0  # between two writes of a rank's live record
    record_life: float = 2.5  # a rank whose live record is older counts as silent
    least_stall: float = 3.0  # for `status`, a job that has waited less is moving
    answer_per_rank: float = 0.002  # on top of `answer`, where all ranks are asked
    longest_save_pause: float = 60.0  # between the saves of a record that is kept
    save_at_exit: float = 2.0  # for the file system, and for the other ranks' records
    save_at_death: float = 0.8  # the same once a signal has come
    unclaimed_record_life: float = 86400.0  # of a live record whose process cannot be seen

    # The guard
    unguarded_ranks: float = 4.0  # at start-up, for ranks that may have no guard
    monitor_interval: float = 0.1  # between the monitor's looks at the journal
    first_question: float = 0.4  # after which the ranks are asked about an open call
    longest_pause: float = 5.0  # between such questions
    digests: float = 5.0  # strict mode holds a finished call so long for the peers' digests
    last_checksums: float = 0.05  # at exit, for those of replicas that a GPU has yet to take
    last_hashes: float = 0.5  # at exit, for other hosts' hashes
    deadlock_after: float = 1.0  # a call that has waited so long is not merely slow to return
    likely_deadlock_after: float = 5.0  # for a cycle that another thread could open
    stragglers: float = 2.0  # for ranks to come to a faulty call, so the minority is known
    stragglers_of_held_call: float = 5.0  # the same in strict mode
    wake_gloo_after: float = 1.0  # so that all ranks hear of a fault before connections fail
    end_blocked_rank_after: float = 4.0  # where the backend cannot be woken
    work_handover: float = 1.0  # just after the launch, only C++ holds a work
    stuck_on_gpu: float = 2.0  # after which a call that the GPU has not finished counts as waiting
    pace_question_a_rank: float = 0.01  # between two looks for stragglers, times the ranks
    pace_interval: float = 2.0  # between such looks, when steps have become slower
    longest_pace_interval: float = 60.0  # and when they have not
    slow_core: float = 15.0  # a rank that only computes more slowly is named after so long
    longest_profile: float = 120.0  # of where the ranks spend their time
    still_waiting: float = 5.0  # a rank that polled a call, or saw it fail, counts as waiting


timings = Timings()
