%% Runs inside the broker and answers the driver over a private socket, so that nothing forks rabbitmqctl and no
%% password is needed. It observes and takes single steps; the driver decides.
%%
%% A connection carries one request, `{"call": NAME, ...}', and one reply, `{"Ok": ...}' or `{"Err": TEXT}'.
%% Other nodes may run another version of this module, so it is never called remotely.
-module(ashlar_bridge).
-export([start/1]).

-define(CALL_TIME, 5000).
-define(CHANGE_TIME, 20000).
-define(REPLICATION_TIME, 250).
-define(COORDINATOR, rabbit_stream_coordinator).
-define(ACTOR, <<"ashlar">>).

start(Path) ->
    spawn(fun() ->
        {ok, Listener} = gen_tcp:listen(0, [binary, {packet, 4}, {active, false}, {ifaddr, {local, Path}}]),
        accept(Listener)
    end).

accept(Listener) ->
    case gen_tcp:accept(Listener) of
        {ok, Socket} -> gen_tcp:controlling_process(Socket, spawn(fun() -> serve(Socket) end));
        {error, _} -> timer:sleep(1000)
    end,
    accept(Listener).

serve(Socket) ->
    Reply =
        try
            {ok, Bytes} = gen_tcp:recv(Socket, 0, ?CALL_TIME),
            Request = #{<<"call">> := Call} = rabbit_json:decode(Bytes),
            #{'Ok' => handle(binary_to_atom(Call), Request)}
        catch
            %% No stack trace: it would hold the arguments, and so a password.
            error:undef:Stack -> failure({undef, element(1, hd(Stack)), element(2, hd(Stack))});
            error:{badmatch, Reason} -> failure(Reason);
            _:Reason -> failure(Reason)
        end,
    _ = gen_tcp:send(Socket, rabbit_json:encode(Reply)),
    gen_tcp:close(Socket).

failure(Reason) ->
    #{'Err' => unicode:characters_to_binary(io_lib:format("~0tp", [Reason], [{chars_limit, 400}]))}.

handle(status, _) ->
    case rabbit:is_running() of
        false ->
            #{named => is_alive(), connected => nodes()};
        true ->
            Members = [_ | _] = rabbit_nodes:list_members(),
            choose_partition_handling(length(Members)),
            #{named => true,
              running => true,
              drained => rabbit_maintenance:is_being_drained_local_read(node()),
              connected => nodes(),
              members => Members,
              lacks_flags => disabled_flags() =/= [] andalso lists:all(fun runs_own_version/1, Members),
              cluster_id => <<_/binary>> = rabbit_runtime_parameters:value_global(internal_cluster_id),
              alarms => [Resource || {{resource_limit, Resource, Node}, _} <- rabbit_alarm:get_alarms(), Node =:= node()]}
    end;
handle(queues, _) ->
    [describe(Queue) || Queue <- replicated_queues()];
handle(groups_of, #{<<"node">> := Name}) ->
    groups_of(binary_to_atom(Name));
handle(classic_queues_of, #{<<"node">> := Name}) ->
    Node = binary_to_atom(Name),
    [(identify(Queue))#{messages => count_messages(Queue)}
     || Queue <- rabbit_amqqueue:list_durable(),
        amqqueue:get_type(Queue) =:= rabbit_classic_queue, amqqueue:qnode(Queue) =:= Node];
handle(Call, #{<<"vhost">> := VHost, <<"name">> := Name, <<"node">> := Node})
  when Call =:= add_replica; Call =:= remove_replica ->
    case rabbit_amqqueue:lookup(rabbit_misc:r(VHost, queue, Name)) of
        {ok, Queue} -> ok = change(Call, amqqueue:get_type(Queue), Queue, VHost, Name, binary_to_atom(Node));
        {error, not_found} -> ok
    end;
handle(forget, #{<<"node">> := Name, <<"stop">> := MayStop}) ->
    Node = binary_to_atom(Name),
    IsUp = net_adm:ping(Node) =:= pong,
    IsUp andalso not MayStop andalso throw({still_running, Node}),
    ok = leave_coordinator(Node),
    IsUp andalso (ok = erpc:call(Node, rabbit, stop, [], 60000)),
    ok = case code:which(rabbit_db_cluster) of
        non_existing -> rabbit_mnesia:forget_cluster_node(Node, false);
        _ -> rabbit_db_cluster:forget_member(Node, false)
    end;
handle(set_account, #{<<"user">> := User, <<"password">> := Password}) ->
    ok = case rabbit_auth_backend_internal:lookup_user(User) of
        {error, not_found} -> rabbit_auth_backend_internal:add_user(User, Password, ?ACTOR, undefined, [administrator]);
        {ok, _} -> change_password(User, Password)
    end;
handle(finish_founding, #{<<"user">> := User}) ->
    [ok = rabbit_auth_backend_internal:set_permissions(User, VHost, <<".*">>, <<".*">>, <<".*">>, ?ACTOR)
     || VHost <- rabbit_vhost:list_names()],
    ok = case rabbit_auth_backend_internal:lookup_user(<<"guest">>) of
        {ok, _} -> rabbit_auth_backend_internal:delete_user(<<"guest">>, ?ACTOR);
        {error, not_found} -> ok
    end;
handle(definitions, _) ->
    true = rabbit:is_running(),
    rabbit_definitions:all_definitions();
handle(import, #{<<"definitions">> := Text}) ->
    ok = rabbit_definitions:import_raw(Text);
handle(enable_flags, _) ->
    ok = rabbit_feature_flags:enable(disabled_flags());
%% Connections between nodes have a cache of their own.
handle(reload_certificates, _) ->
    _ = (catch gen_server:call(ssl_pem_cache_dist, {unconditionally_clear_pem_cache, []})),
    ok = ssl:clear_pem_cache();
handle(set_cookie, #{<<"cookie">> := Cookie}) ->
    erlang:set_cookie(binary_to_atom(Cookie)).

%% Deprecations are kept as flags too, and to enable one would take a feature away.
disabled_flags() ->
    [Name || {Name, Flag} <- maps:to_list(rabbit_feature_flags:list(disabled, stable)),
             not is_map_key(deprecation_phase, Flag)].

runs_own_version(Node) ->
    lists:member(Node, [node() | nodes()])
        andalso (catch erpc:call(Node, rabbit_misc, version, [], ?CALL_TIME)) =:= rabbit_misc:version().

change_password(User, Password) ->
    case rabbit_auth_backend_internal:user_login_authentication(User, [{password, Password}]) of
        {ok, _} -> ok;
        _ -> rabbit_auth_backend_internal:change_password(User, Password, ?ACTOR)
    end.

%% One of two nodes is a minority, and would pause whenever the other restarts.
choose_partition_handling(Size) ->
    case {application:get_env(rabbit, cluster_partition_handling), persistent_term:get(?MODULE, configured)} of
        {{ok, pause_minority}, _} when Size < 3 -> set_partition_handling(autoheal, relaxed);
        {_, relaxed} when Size >= 3 -> set_partition_handling(pause_minority, configured);
        _ -> ok
    end.

set_partition_handling(Mode, Why) ->
    persistent_term:put(?MODULE, Why),
    application:set_env(rabbit, cluster_partition_handling, Mode).

replicated_queues() ->
    [Queue || Queue <- rabbit_amqqueue:list(),
              lists:member(amqqueue:get_type(Queue), [rabbit_quorum_queue, rabbit_stream_queue])].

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

count_messages(Queue) ->
    case catch rabbit_amqqueue:info(Queue, [messages]) of
        [{messages, Count}] when is_integer(Count) -> Count;
        _ -> null
    end.

%% Whatever needs a majority and has a member on the node. A Raft member is healthy if it votes, and holds all that
%% was committed a moment ago: one that is still copying the log cannot confirm a message.
groups_of(Node) ->
    Running = rabbit_nodes:list_running(),
    Cluster = #{subject => cluster, members => rabbit_nodes:list_members()},
    Groups = [{raft_name(Queue), describe(Queue)} || Queue <- replicated_queues()]
        ++ [{?COORDINATOR, #{subject => stream_coordinator, members => coordinators(Running)}},
            {metadata_raft_name(), Cluster}],
    Marked = [{Raft, Group, Up, lists:max([0 | [Committed || {_, Committed, _} <- progress(Raft, Up)]])}
              || {Raft, Group = #{members := Members}} <- Groups, lists:member(Node, Members),
                 Up <- [[Member || Member <- Members, lists:member(Member, Running)]]],
    timer:sleep(?REPLICATION_TIME),
    [Group#{healthy => [Member || {Member, _, Written} <- progress(Raft, Up), Written >= Mark]}
     || {Raft, Group, Up, Mark} <- Marked].

raft_name(Queue) ->
    case amqqueue:get_type(Queue) of
        rabbit_quorum_queue -> element(1, amqqueue:get_pid(Queue));
        rabbit_stream_queue -> none
    end.

metadata_raft_name() ->
    case code:which(rabbit_khepri) =/= non_existing andalso rabbit_khepri:is_enabled() of
        true -> rabbitmq_metadata;
        false -> none
    end.

progress(none, Nodes) ->
    [{Node, 0, 0} || Node <- Nodes];
progress(Raft, Nodes) ->
    [{Node, Committed, Written}
     || Node <- Nodes,
        Metrics = #{state := State, commit_index := Committed, last_written_index := Written}
            <- [catch erpc:call(Node, ra, key_metrics, [{Raft, Node}], ?CALL_TIME)],
        State =:= leader orelse State =:= follower,
        maps:get(membership, Metrics, voter) =:= voter].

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
