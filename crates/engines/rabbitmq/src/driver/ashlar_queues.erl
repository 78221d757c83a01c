%% The calls of `ashlar_bridge' that are about queues, their replicas, and the nodes that hold them.
-module(ashlar_queues).
-export([handle/3]).

-define(CALL_TIME, 5000).
-define(CHANGE_TIME, 20000).
-define(STOP_TIME, 60000).
-define(REPLICATION_TIME, 250).
-define(COORDINATOR, rabbit_stream_coordinator).
-define(ACTOR, <<"ashlar">>).

handle(queues, _, _) ->
    [describe(Queue) || Queue <- replicated_queues()];
handle(groups_of, Node, _) ->
    groups_of(Node);
handle(classic_queues_of, Node, _) ->
    lists:sort([identify(Queue) || Queue <- rabbit_amqqueue:list_durable(), is_classic(Queue), holders(Queue) =:= [Node]]);
handle(inspect, Node, _) ->
    ashlar_links:drop_replaced(),
    Queues = rabbit_amqqueue:list_durable(),
    Scarce = lists:usort([{Holder, length(Holders), identify(Queue)}
                          || Queue <- Queues, Holders <- [holders(Queue)], length(Holders) < 3,
                             length(Holders) =:= 1 orelse not is_classic(Queue), Holder <- Holders]),
    #{scarce => [#{node => Holder, copies => Copies, queue => Queue} || {Holder, Copies, Queue} <- lists:ukeysort(1, Scarce)],
      stopped_vhosts => [VHost || VHost <- rabbit_vhost:list_names(), not rabbit_vhost_sup_sup:is_vhost_alive(VHost)],
      stopped_queues => [identify(Queue) || Queue <- Queues, lists:member(Node, holders(Queue)), is_stopped(Queue)]};
handle(remembers, Node, _) ->
    lists:member(Node, rabbit_nodes:list_members())
        orelse lists:any(fun(Queue) -> lists:member(Node, replicas(Queue)) end, replicated_queues())
        orelse lists:member(Node, coordinators(rabbit_nodes:list_running()))
        orelse saved(Node) =/= none;
handle(Call, Node, #{<<"vhost">> := VHost, <<"name">> := Name}) when Call =:= add_replica; Call =:= remove_replica ->
    case rabbit_amqqueue:lookup(rabbit_misc:r(VHost, queue, Name)) of
        {ok, Queue} -> ok = change(Call, amqqueue:get_type(Queue), Queue, VHost, Name, Node);
        {error, not_found} -> ok
    end;
handle(start_replica, Node, #{<<"vhost">> := VHost, <<"name">> := Name}) ->
    {ok, Queue} = rabbit_amqqueue:lookup(rabbit_misc:r(VHost, queue, Name)),
    {raft, Raft} = log_of(Queue),
    ok = ra:restart_server(quorum_queues, {Raft, Node}),
    %% A damaged log may end it only as it is read.
    {ok, _, _} = ra:members({local, {Raft, Node}}, ?CALL_TIME),
    ok;
%% By itself the coordinator takes in one node every 30 s, and a node outside it serves no consumer of a stream.
handle(join_coordinator, Node, _) ->
    Members = coordinators(rabbit_nodes:list_running()),
    Members =:= [] orelse lists:member(Node, Members) orelse begin
        {ok, _, Leader} = ra:members([{?COORDINATOR, Member} || Member <- Members], ?CALL_TIME),
        ok = ra:cast_aux_command(Leader, maybe_resize_coordinator_cluster),
        false
    end;
%% The mark alone keeps new queues off the node, and disturbs no client.
handle(mark_as_leaving, _, _) ->
    true = rabbit_maintenance:mark_as_being_drained();
handle(Call, Node, _) when Call =:= drain; Call =:= revive ->
    rabbit:is_running(Node) andalso (ok = erpc:call(Node, rabbit_maintenance, Call, [], ?STOP_TIME));
%% The declarations are on record before any is deleted, so that another node can finish the work.
handle(give_up_queues, Node, _) ->
    true = not lists:member(Node, rabbit_nodes:list_running()),
    Lost = [Queue || Queue <- rabbit_amqqueue:list_durable(), holders(Queue) =:= [Node]],
    Lost =/= [] andalso save(Node, ashlar_definitions:of_queues(Lost)),
    [{ok, _} = rabbit_amqqueue:delete(Queue, false, false, ?ACTOR) || Queue <- Lost, not is_classic(Queue)],
    lists:sort([identify(Queue) || Queue <- Lost]);
handle(take_saved_queues, Node, _) ->
    saved(Node) =/= none andalso begin
        _ = ashlar_definitions:declare(saved(Node)),
        _ = rabbit_runtime_parameters:clear_global(saved_name(Node), ?ACTOR),
        true
    end;
handle(forget, Node, #{<<"stop">> := MayStop}) ->
    IsMember = lists:member(Node, rabbit_nodes:list_members()),
    IsUp = IsMember andalso net_adm:ping(Node) =:= pong,
    IsUp andalso not MayStop andalso throw({still_running, Node}),
    ok = leave_coordinator(Node),
    IsUp andalso (ok = erpc:call(Node, rabbit, stop, [], ?STOP_TIME)),
    ok = case code:which(rabbit_db_cluster) of
        _ when not IsMember -> ok;
        non_existing -> rabbit_mnesia:forget_cluster_node(Node, false);
        _ -> rabbit_db_cluster:forget_member(Node, false)
    end.

saved_name(Node) ->
    list_to_atom("ashlar.lost-queues." ++ atom_to_list(Node)).

saved(Node) ->
    case rabbit_runtime_parameters:value_global(saved_name(Node)) of
        not_found -> none;
        Text -> rabbit_json:decode(Text)
    end.

save(Node, Definitions) ->
    Earlier = case saved(Node) of none -> #{}; Found -> Found end,
    Merged = maps:map(fun(List, Items) -> lists:usort(Items ++ maps:get(List, Earlier, [])) end,
                      rabbit_json:decode(rabbit_json:encode(Definitions))),
    ok = rabbit_runtime_parameters:set_global(saved_name(Node), iolist_to_binary(rabbit_json:encode(Merged)), ?ACTOR).

is_classic(Queue) ->
    amqqueue:get_type(Queue) =:= rabbit_classic_queue.

is_replicated(Queue) ->
    lists:member(amqqueue:get_type(Queue), [rabbit_quorum_queue, rabbit_stream_queue]).

replicated_queues() ->
    lists:filter(fun is_replicated/1, rabbit_amqqueue:list()).

%% The nodes with a durable queue's messages. An exclusive queue ends with its connection, and so has none to keep.
holders(Queue) ->
    case {is_replicated(Queue), is_classic(Queue), amqqueue:get_exclusive_owner(Queue)} of
        {true, _, _} -> replicas(Queue);
        {_, true, none} -> [amqqueue:qnode(Queue) | mirrors(Queue)];
        _ -> []
    end.

%% Only versions before 4 mirror classic queues, and only the record of a running queue lists the mirrors.
mirrors(Queue) ->
    case erlang:function_exported(amqqueue, get_sync_slave_pids, 1) andalso rabbit_amqqueue:lookup(amqqueue:get_name(Queue)) of
        {ok, Live} -> [node(Pid) || Pids <- [amqqueue:get_sync_slave_pids(Live)], is_list(Pids), Pid <- Pids,
                                    lists:member(node(Pid), [node() | nodes()])];
        _ -> []
    end.

%% Whether this node's part of the queue does not run.
is_stopped(Queue) ->
    case amqqueue:get_type(Queue) of
        rabbit_quorum_queue -> whereis(raft_name(Queue)) =:= undefined;
        rabbit_stream_queue -> rabbit_stream_queue:get_overview(amqqueue:get_name(Queue)) =:= undefined;
        rabbit_classic_queue ->
            case rabbit_amqqueue:lookup(amqqueue:get_name(Queue)) of
                {ok, Live} -> amqqueue:qnode(Live) =:= node() andalso not is_process_alive(amqqueue:get_pid(Live));
                {error, not_found} -> true
            end
    end.

identify(Queue) ->
    {resource, VHost, queue, Name} = amqqueue:get_name(Queue),
    #{vhost => VHost, name => Name}.

describe(Queue) ->
    Sizes = [Size || {Key, _, Size} <- amqqueue:get_arguments(Queue), is_integer(Size), Size > 0,
                     lists:member(Key, [<<"x-quorum-initial-group-size">>, <<"x-initial-cluster-size">>])],
    #{subject => #{queue => identify(Queue)}, members => replicas(Queue), size => hd(Sizes ++ [null])}.

replicas(Queue) ->
    case amqqueue:get_type_state(Queue) of
        #{nodes := Nodes} when is_map(Nodes) -> maps:keys(Nodes);
        #{nodes := Nodes} -> Nodes
    end.

%% Whatever needs a majority and has a member on the node. A member is current if it holds all that was committed a
%% moment ago, and healthy if it also votes: one that is still copying the log cannot confirm a message.
groups_of(Node) ->
    Running = rabbit_nodes:list_running(),
    Cluster = #{subject => cluster, members => rabbit_nodes:list_members()},
    Groups = [{log_of(Queue), describe(Queue)} || Queue <- replicated_queues()]
        ++ [{{raft, ?COORDINATOR}, #{subject => stream_coordinator, members => coordinators(Running)}},
            {metadata_log(), Cluster}],
    Marked = [{Log, Group, Up, lists:max([-1 | [Committed || {_, Committed, _, _} <- progress(Log, Up)]])}
              || {Log, Group = #{members := Members}} <- Groups, lists:member(Node, Members),
                 Up <- [[Member || Member <- Members, lists:member(Member, Running)]]],
    timer:sleep(?REPLICATION_TIME),
    [Group#{current => [Member || {Member, _} <- Current], healthy => [Member || {Member, voter} <- Current]}
     || {Log, Group, Up, Mark} <- Marked,
        Current <- [[{Member, Vote} || {Member, _, Written, Vote} <- progress(Log, Up), Written >= Mark]]].

log_of(Queue) ->
    case amqqueue:get_type(Queue) of
        rabbit_quorum_queue -> {raft, raft_name(Queue)};
        rabbit_stream_queue -> {stream, amqqueue:get_name(Queue)}
    end.

raft_name(Queue) ->
    element(1, amqqueue:get_pid(Queue)).

metadata_log() ->
    case code:which(rabbit_khepri) =/= non_existing andalso rabbit_khepri:is_enabled() of
        true -> {raft, rabbitmq_metadata};
        false -> none
    end.

progress(none, Nodes) ->
    [{Node, 0, 0, voter} || Node <- Nodes];
progress({stream, Name}, Nodes) ->
    [{Node, Offset, Offset, voter}
     || Node <- Nodes,
        {_, #{offset := Offset}} <- [catch erpc:call(Node, rabbit_stream_queue, get_overview, [Name], ?CALL_TIME)]];
progress({raft, Raft}, Nodes) ->
    [{Node, Committed, Written, maps:get(membership, Metrics, voter)}
     || Node <- Nodes,
        Metrics = #{state := State, commit_index := Committed, last_written_index := Written} <- [catch metrics(Raft, Node)],
        State =:= leader orelse State =:= follower].

%% RabbitMQ 3.12 has no counters for this, so the member itself is asked.
metrics(Raft, Node) ->
    try
        erpc:call(Node, ra, key_metrics, [{Raft, Node}], ?CALL_TIME)
    catch error:{exception, undef, _} ->
        {ok, Overview = #{log := #{last_written_index_term := {Written, _}}}, _} = ra:member_overview({Raft, Node}),
        Overview#{last_written_index => Written, state => erpc:call(Node, ets, lookup_element, [ra_state, Raft, 2], ?CALL_TIME)}
    end.

%% Empty until the first stream is declared.
coordinators(Nodes) ->
    lists:usort([Member || Node <- Nodes,
                           {ok, Members, _} <- [catch ra:members({local, {?COORDINATOR, Node}}, ?CALL_TIME)],
                           {_, Member} <- Members]).

%% The coordinator takes in new nodes by itself, but would keep one that returns empty under its old name.
leave_coordinator(Node) ->
    Members = coordinators(rabbit_nodes:list_running() -- [Node]),
    case lists:member(Node, Members) of
        false -> ok;
        true ->
            Others = [{?COORDINATOR, Member} || Member <- Members -- [Node]],
            {ok, _, _} = ra:remove_member(Others, {?COORDINATOR, Node}, ?CHANGE_TIME),
            ok
    end.

change(add_replica, rabbit_stream_queue, _, VHost, Name, Node) ->
    rabbit_stream_queue:add_replica(VHost, Name, Node);
change(remove_replica, rabbit_stream_queue, _, VHost, Name, Node) ->
    rabbit_stream_queue:delete_replica(VHost, Name, Node);
change(add_replica, rabbit_quorum_queue, Queue, VHost, Name, Node) ->
    repair_unless_ok(rabbit_quorum_queue:add_member(VHost, Name, Node, ?CHANGE_TIME), Queue, VHost, Name, Node);
change(remove_replica, rabbit_quorum_queue, Queue, VHost, Name, Node) ->
    repair_unless_ok(rabbit_quorum_queue:delete_member(VHost, Name, Node), Queue, VHost, Name, Node).

%% An interrupted change leaves Raft ahead of the queue's record, or a stray server, and each retry would trip on it.
repair_unless_ok(ok, _, _, _, _) ->
    ok;
repair_unless_ok(Error, Queue, VHost, Name, Node) ->
    Raft = raft_name(Queue),
    case ra:members([{Raft, Member} || Member <- replicas(Queue) -- [Node]], ?CALL_TIME) of
        {ok, Members, _} ->
            catch rabbit_quorum_queue:repair_amqqueue_nodes(VHost, Name),
            lists:member({Raft, Node}, Members) orelse (catch ra:force_delete_server(quorum_queues, {Raft, Node}));
        _ ->
            ok
    end,
    Error.
