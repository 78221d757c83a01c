%% Shovels and federation upstreams that a restore has left off. Users call `start' through `rabbitmqctl eval'.
%%
%% Each is a parameter of its virtual host, under a component that no plugin acts on. So the passwords in its URIs are
%% shown only to those who could see the link itself.
-module(ashlar_links).
-export([start/0, start/2, off/0, keep_off/4, drop_replaced/0]).

-define(ACTOR, <<"ashlar">>).

start() ->
    start_each(kept()).

start(VHost, Name) ->
    Wanted = {unicode:characters_to_binary(VHost), unicode:characters_to_binary(Name)},
    case [Link || Link = {InVHost, _, Named, _} <- kept(), {InVHost, Named} =:= Wanted] of
        [] -> {error, not_found};
        Links -> start_each(Links)
    end.

start_each(Links) ->
    case [{VHost, Name, Error} || Link = {VHost, _, Name, _} <- Links, Error <- [start_one(Link)], Error =/= ok] of
        [] -> ok;
        Errors -> {error, Errors}
    end.

start_one(Link = {VHost, Kind, Name, Value}) ->
    case is_replaced(Link) orelse rabbit_runtime_parameters:set(VHost, Kind, Name, Value, ?ACTOR) of
        Done when Done =:= true; Done =:= ok -> drop(Link);
        Error -> Error
    end.

off() ->
    [#{vhost => VHost, kind => Kind, name => Name} || Link = {VHost, Kind, Name, _} <- kept(), not is_replaced(Link)].

keep_off(VHost, Kind, Name, Value) ->
    case rabbit_db_rtparams:set(VHost, component(Kind), Name, maps:to_list(Value)) of
        {error, _} = Error -> Error;
        _ -> ok
    end.

%% A link that was declared again under its name, by hand or by a manifest, takes the place of the one that is off.
drop_replaced() ->
    [drop(Link) || Link <- kept(), is_replaced(Link)].

is_replaced({VHost, Kind, Name, _}) ->
    rabbit_runtime_parameters:lookup(VHost, Kind, Name) =/= not_found.

drop({VHost, Kind, Name, _}) ->
    _ = rabbit_runtime_parameters:clear(VHost, component(Kind), Name, ?ACTOR),
    ok.

kept() ->
    lists:sort([{VHost, Kind, Name, Value}
                || Kind <- [<<"shovel">>, <<"federation-upstream">>],
                   Parameter <- rabbit_runtime_parameters:list_component(component(Kind)),
                   #{vhost := VHost, name := Name, value := Value} <- [maps:from_list(Parameter)]]).

component(Kind) ->
    <<Kind/binary, "-off">>.
