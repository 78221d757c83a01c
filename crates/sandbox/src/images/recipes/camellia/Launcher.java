import com.netease.nim.camellia.redis.proxy.util.CamelliaRedisProxyStarter;

/**
 * Starts Camellia's Redis proxy, whose jars have no main class. Settings come from the environment, so that no
 * password is on a command line: CAMELLIA_ROUTE, and optionally CAMELLIA_PORT and CAMELLIA_PASSWORD.
 */
public final class Launcher {
    public static void main(String[] arguments) throws ReflectiveOperationException {
        // Below this level Camellia logs passwords.
        System.getProperties().putIfAbsent("org.slf4j.simpleLogger.defaultLogLevel", "warn");
        String route = setting("CAMELLIA_ROUTE", null);
        if (route == null) {
            fail("CAMELLIA_ROUTE is not set");
        }
        try {
            CamelliaRedisProxyStarter.updatePort(Integer.parseInt(setting("CAMELLIA_PORT", "6380")));
        } catch (NumberFormatException error) {
            fail("CAMELLIA_PORT is not a number");
        }
        try {
            CamelliaRedisProxyStarter.updateRouteConf(route);
        } catch (RuntimeException error) {
            // Its message may quote the route, password and all.
            fail("CAMELLIA_ROUTE is not a route that Camellia accepts");
        }
        CamelliaRedisProxyStarter.updatePassword(setting("CAMELLIA_PASSWORD", null));
        decodeOneCommandAtATime();
        CamelliaRedisProxyStarter.start();
        if (!CamelliaRedisProxyStarter.isStart()) {
            fail("the proxy did not start; the lines above say why");
        }
        System.err.println("the proxy is ready");
    }

    /** Release 1.1.1 never answers the commands that follow AUTH or PING in a batch, and clients pipeline those. */
    private static void decodeOneCommandAtATime() throws ReflectiveOperationException {
        try {
            Object properties = CamelliaRedisProxyStarter.class.getMethod("getServerProperties").invoke(null);
            properties.getClass().getMethod("setCommandDecodeMaxBatchSize", int.class).invoke(properties, 1);
        } catch (NoSuchMethodException absent) {
            // Later releases have neither the fault nor the method.
        }
    }

    private static String setting(String name, String otherwise) {
        String value = System.getenv(name);
        return value == null || value.isEmpty() ? otherwise : value;
    }

    /** Camellia's threads would keep the process alive if main only returned. */
    private static void fail(String reason) {
        System.err.println("error: " + reason);
        System.exit(1);
    }
}
