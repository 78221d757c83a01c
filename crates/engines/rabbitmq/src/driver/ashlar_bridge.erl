%% Runs inside the broker and answers the driver over a private socket, so that nothing forks rabbitmqctl and no
%% password is needed. It observes and takes single steps; the driver decides.
%%
%% A connection carries one request, `{"call": NAME, ...}', and one reply, `{"Ok": ...}' or `{"Err": TEXT}'.
%% Other nodes may run another version of this module and of those that it uses, so they are never called remotely.
-module(ashlar_bridge).
-export([start/1]).

-define(CALL_TIME, 5000).
-define(ACTOR, <<"ashlar">>).
-define(PLUGIN, "ashlar.plugin.").
-define(LOSSES, 'ashlar.losses').
-define(MAX_LOSSES, 5).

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
              suspended => lists:any(fun is_suspended/1, ranch_server:get_listener_sups()),
              plugins => plugin_choices(),
              overridden => overridden_settings(),
              links_off => ashlar_links:off(),
              losses => losses(),
              queue_count => rabbit_amqqueue:count(),
              connected => nodes(),
              members => Members,
              lacks_flags => disabled_flags() =/= [] andalso lists:all(fun runs_own_version/1, Members),
              cluster_id => <<_/binary>> = rabbit_runtime_parameters:value_global(internal_cluster_id),
              alarms => [Resource || {{resource_limit, Resource, Node}, _} <- rabbit_alarm:get_alarms(), Node =:= node()]}
    end;
handle(keep_account, #{<<"user">> := User, <<"password">> := Password, <<"is_new">> := IsNew}) ->
    keep_user(User, Password, IsNew) ++ [permissions || keep_permissions(User)];
handle(remove_guest, _) ->
    ok = case rabbit_auth_backend_internal:lookup_user(<<"guest">>) of
        {ok, _} -> rabbit_auth_backend_internal:delete_user(<<"guest">>, ?ACTOR);
        {error, not_found} -> ok
    end;
handle(applications, _) ->
    [Name || {Name, _, _} <- application:which_applications(?CALL_TIME)];
handle(apply_plugins, _) ->
    {ok, File} = application:get_env(rabbit, enabled_plugins_file),
    {ok, _, _} = rabbit_plugins:ensure(File),
    ok;
handle(share_plugin, #{<<"name">> := Name, <<"enabled">> := null}) ->
    _ = rabbit_runtime_parameters:clear_global(<<?PLUGIN, Name/binary>>, ?ACTOR),
    ok;
handle(share_plugin, #{<<"name">> := Name, <<"enabled">> := Enabled}) ->
    ok = rabbit_runtime_parameters:set_global(<<?PLUGIN, Name/binary>>, Enabled, ?ACTOR);
%% A node without `ashlar_links' runs an agent that does not share its plugins.
handle(unshared_plugins, _) ->
    lists:usort([Plugin || Node <- rabbit_nodes:list_running(),
                           not erpc:call(Node, erlang, module_loaded, [ashlar_links], ?CALL_TIME),
                           {ok, File} <- [erpc:call(Node, application, get_env, [rabbit, enabled_plugins_file], ?CALL_TIME)],
                           Plugin <- erpc:call(Node, rabbit_plugins, read_enabled, [File], ?CALL_TIME)]);
handle(unknown_exchange_types, _) ->
    Types = lists:usort([Type || Exchange <- rabbit_exchange:list(), {type, Type} <- rabbit_exchange:info(Exchange, [type])]),
    [Type || Type <- Types, rabbit_registry:lookup_module(exchange, Type) =:= {error, not_found}];
handle(note_loss, #{<<"text">> := Text}) ->
    ok = rabbit_runtime_parameters:set_global(?LOSSES, lists:sublist([Text | losses() -- [Text]], ?MAX_LOSSES), ?ACTOR);
handle(definitions, _) ->
    true = rabbit:is_running(),
    ashlar_definitions:export();
handle(import, #{<<"definitions">> := Definitions}) ->
    ok = ashlar_definitions:import(Definitions);
handle(declare, #{<<"definitions">> := Definitions}) ->
    ashlar_definitions:declare(Definitions);
handle(start_vhost, #{<<"vhost">> := VHost}) ->
    _ = rabbit_vhost_sup_sup:start_vhost(VHost),
    true = rabbit_vhost_sup_sup:is_vhost_alive(VHost);
handle(keep_off, #{<<"vhost">> := VHost, <<"component">> := Kind, <<"name">> := Name, <<"value">> := Value}) ->
    ok = ashlar_links:keep_off(VHost, Kind, Name, Value);
handle(enable_flags, _) ->
    ok = rabbit_feature_flags:enable(disabled_flags());
handle(rebalance, _) ->
    spawn(fun() -> catch rabbit_amqqueue:rebalance(all, <<".*">>, <<".*">>) end),
    ok;
%% Connections between nodes have a cache of their own.
handle(reload_certificates, _) ->
    _ = (catch gen_server:call(ssl_pem_cache_dist, {unconditionally_clear_pem_cache, []})),
    ok = ssl:clear_pem_cache();
handle(set_cookie, #{<<"cookie">> := Cookie}) ->
    erlang:set_cookie(binary_to_atom(Cookie));
handle(Call, Request = #{<<"node">> := Node}) ->
    ashlar_queues:handle(Call, binary_to_atom(Node), Request);
handle(Call, Request) ->
    ashlar_queues:handle(Call, node(), Request).

is_suspended({Listener, _}) ->
    (catch ranch:get_status(Listener)) =:= suspended.

plugin_choices() ->
    maps:from_list([{Plugin, Enabled}
                    || Parameter <- rabbit_runtime_parameters:list_global(),
                       <<?PLUGIN, Plugin/binary>> <- [atom_to_binary(proplists:get_value(name, Parameter))],
                       Enabled <- [proplists:get_value(value, Parameter)], is_boolean(Enabled)]).

losses() ->
    case rabbit_runtime_parameters:value_global(?LOSSES) of
        Texts when is_list(Texts) -> [Text || Text <- Texts, is_binary(Text)];
        _ -> []
    end.

%% What `rabbitmqctl' can change until the next start. The first values that are seen are those of the configuration.
overridden_settings() ->
    Now = [{vm_memory_high_watermark, vm_memory_monitor:get_vm_memory_high_watermark()},
           {disk_free_limit, rabbit_disk_monitor:get_disk_free_limit()}]
        ++ [{cluster_name, rabbit_nodes:cluster_name()} || application:get_env(rabbit, cluster_name) =/= undefined],
    First = application:get_env(?MODULE, settings, Now),
    application:set_env(?MODULE, settings, First),
    [Name || {Name, _} <- Now -- First].

%% Returns what it has changed. While a new password reaches the agents one by one, those that lack it must not set
%% the old one back. So each node shows which hash it accepts, and only a new password replaces such a hash.
keep_user(User, Password, IsNew) ->
    case rabbit_auth_backend_internal:lookup_user(User) of
        {error, not_found} ->
            put_user(User, Password, [administrator]),
            [account];
        {ok, Record} ->
            {Hash, Held} = {internal_user:get_password_hash(Record), internal_user:get_tags(Record)},
            Tags = Held ++ ([administrator] -- Held),
            Tags =:= Held orelse (ok = rabbit_auth_backend_internal:set_tags(User, Tags, ?ACTOR)),
            IsRight = element(1, rabbit_auth_backend_internal:user_login_authentication(User, [{password, Password}])) =:= ok,
            application:set_env(?MODULE, accepted_hash, IsRight andalso Hash),
            MustSet = not IsRight andalso (IsNew orelse not is_accepted_elsewhere(Hash)),
            MustSet andalso put_user(User, Password, Tags),
            [tags || Tags =/= Held] ++ [password || MustSet]
    end.

is_accepted_elsewhere(Hash) ->
    Answers = erpc:multicall(nodes(), application, get_env, [?MODULE, accepted_hash], ?CALL_TIME),
    lists:member({ok, {ok, Hash}}, Answers).

%% As a hash, which no credential validator can refuse.
put_user(User, Password, Tags) ->
    Hash = rabbit_password:hash(Password),
    application:set_env(?MODULE, accepted_hash, Hash),
    Fields = #{name => User, password_hash => base64:encode(Hash), tags => [atom_to_binary(Tag) || Tag <- Tags]},
    rabbit_auth_backend_internal:put_user(Fields, ?ACTOR).

keep_permissions(User) ->
    Whole = [proplists:get_value(vhost, Rights)
             || Rights <- rabbit_auth_backend_internal:list_user_permissions(User),
                lists:all(fun(Right) -> lists:member({Right, <<".*">>}, Rights) end, [configure, write, read])],
    %% A virtual host may be deleted meanwhile.
    lists:member(ok, [catch rabbit_auth_backend_internal:set_permissions(User, VHost, <<".*">>, <<".*">>, <<".*">>, ?ACTOR)
                      || VHost <- rabbit_vhost:list_names() -- Whole]).

%% Deprecations are kept as flags too, and to enable one would take a feature away.
disabled_flags() ->
    [Name || {Name, Flag} <- maps:to_list(rabbit_feature_flags:list(disabled, stable)),
             not is_map_key(deprecation_phase, Flag)].

runs_own_version(Node) ->
    lists:member(Node, [node() | nodes()])
        andalso (catch erpc:call(Node, rabbit_misc, version, [], ?CALL_TIME)) =:= rabbit_misc:version().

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
