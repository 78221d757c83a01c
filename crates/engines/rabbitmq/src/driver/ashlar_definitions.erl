%% Export and import, with the declarations that RabbitMQ's own would leave out.
-module(ashlar_definitions).
-export([export/0, of_queues/1, import/1, declare/1]).

%% RabbitMQ exports no internal exchange, and under Mnesia may not list a durable queue whose node is down.
export() ->
    All = #{exchanges := Exchanges, queues := Queues, bindings := Bindings} = rabbit_definitions:all_definitions(),
    Absent = [Queue || Queue <- rabbit_amqqueue:list_durable(), amqqueue:get_exclusive_owner(Queue) =:= none,
                       not rabbit_amqqueue:exists(amqqueue:get_name(Queue))],
    #{queues := MoreQueues, bindings := MoreBindings} = of_queues(Absent),
    {Federated, Internal} = lists:partition(fun(#{arguments := Arguments}) -> is_map_key(<<"x-internal-purpose">>, Arguments) end,
                                            internal_exchanges()),
    %% Federation makes its own exchanges and their bindings again.
    Ends = [{VHost, Name} || #{vhost := VHost, name := Name} <- Federated],
    Kept = [Binding || Binding = #{<<"vhost">> := VHost, <<"source">> := From, <<"destination">> := To} <- Bindings,
                       not lists:member({VHost, From}, Ends), not lists:member({VHost, To}, Ends)],
    All#{exchanges := Exchanges ++ Internal, queues := Queues ++ MoreQueues, bindings := Kept ++ MoreBindings}.

internal_exchanges() ->
    [Fields#{vhost => VHost, name => Name, arguments => rabbit_misc:amqp_table(Arguments)}
     || Exchange <- rabbit_exchange:list(),
        Fields = #{internal := true, name := {resource, VHost, exchange, Name}, arguments := Arguments}
            <- [maps:from_list(rabbit_exchange:info(Exchange, [name, type, durable, auto_delete, internal, arguments]))],
        not is_reserved(Name)].

is_reserved(<<"amq.", _/binary>>) -> true;
is_reserved(_) -> false.

of_queues([]) ->
    #{queues => [], bindings => []};
of_queues(Queues) ->
    Names = maps:from_keys([amqqueue:get_name(Queue) || Queue <- Queues], true),
    #{queues => [queue(Queue) || Queue <- Queues],
      bindings => [#{vhost => VHost, source => Source, destination => Name, destination_type => queue,
                     routing_key => Key, arguments => rabbit_misc:amqp_table(Arguments)}
                   || {binding, {resource, VHost, exchange, Source}, Key, To = {resource, _, queue, Name}, Arguments}
                          <- lists:usort(rabbit_binding:list_explicit() ++ durable_bindings()),
                      Source =/= <<>>, is_map_key(To, Names)]}.

%% The type is spelt out, since the virtual host's default may have changed.
queue(Queue) ->
    {resource, VHost, queue, Name} = amqqueue:get_name(Queue),
    Type = case amqqueue:get_type(Queue) of
        rabbit_quorum_queue -> quorum;
        rabbit_stream_queue -> stream;
        _ -> classic
    end,
    Arguments = rabbit_misc:amqp_table(amqqueue:get_arguments(Queue)),
    #{vhost => VHost, name => Name, type => Type, durable => true, auto_delete => amqqueue:is_auto_delete(Queue),
      arguments => Arguments#{<<"x-queue-type">> => Type}}.

%% Mnesia's table, which Khepri leaves empty or removes.
durable_bindings() ->
    try [Binding || {route, Binding, _} <- ets:tab2list(rabbit_durable_route)] catch error:badarg -> [] end.

import(Definitions) ->
    rabbit_definitions:import_raw(iolist_to_binary(rabbit_json:encode(Definitions))).

%% An import passes over a queue that it cannot declare, and stops at a binding that lacks an end, such as the
%% exclusive queue of a client. Returns the exchanges that bindings lack.
declare(#{<<"queues">> := Queues, <<"bindings">> := Bindings}) ->
    Wanted = [Queue || Queue = #{<<"vhost">> := VHost, <<"name">> := Name} <- Queues,
                       rabbit_vhost:exists(VHost), not is_reserved(Name)],
    ok = import(#{queues => Wanted}),
    [exists({VHost, <<"queue">>, Name}) orelse throw({cannot_declare_queue, VHost, Name})
     || #{<<"vhost">> := VHost, <<"name">> := Name, <<"durable">> := true} <- Wanted],
    {Whole, Broken} = lists:partition(fun(Binding) -> lists:all(fun exists/1, ends(Binding)) end, Bindings),
    ok = import(#{bindings => Whole}),
    lists:usort([Name || Binding <- Broken, End = {_, <<"exchange">>, Name} <- ends(Binding), not exists(End)]).

ends(#{<<"vhost">> := VHost, <<"source">> := From, <<"destination_type">> := Kind, <<"destination">> := To}) ->
    [{VHost, <<"exchange">>, From}, {VHost, Kind, To}].

exists({VHost, <<"queue">>, Name}) -> rabbit_amqqueue:exists(rabbit_misc:r(VHost, queue, Name));
exists({VHost, <<"exchange">>, Name}) -> rabbit_exchange:exists(rabbit_misc:r(VHost, exchange, Name)).
